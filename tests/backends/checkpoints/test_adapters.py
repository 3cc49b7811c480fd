"""Naming, finding and downloading adapters, and keeping a fine-tune apart from its base."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download

from tests.support.adapters import WEIGHTS, edit_tensors, save_adapter
from tests.support.generation import Answer, picture, request, user
from tests.support.hosting import edit_json
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.progress import Progress
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.plain import PlainModel

pytestmark = pytest.mark.usefixtures("quick_downloads")

CONFIG = "adapter_config.json"
ASKED = request(user(picture(), "What?"))


@pytest.fixture(scope="module")
def base():
    return str(miniature("qwen2_vl"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("lora"), miniature("qwen2_vl")).folder


@pytest.fixture
def lora(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "lora")


def reply(pool, name):
    return Answer(list(pool.backend(name).stream(ASKED))).ids


@pytest.mark.slow
def test_a_fine_tune_and_its_base_share_neither_weights_nor_caches(make_pool, base, lora):
    untuned = reply(make_pool(), base)
    entry = ModelEntry(name="ours", source=base, adapter=str(lora))
    pool = make_pool(entry, model=["ours"])
    tuned = reply(pool, "ours")
    assert pool.status("ours").loaded and not pool.status("ours (base)").loaded
    assert reply(pool, "ours (base)") == reply(pool, base) == untuned != tuned
    assert reply(pool, "ours") == reply(pool, str(lora)) == tuned
    assert [pool.lineup.base_name(name) for name in ("ours", base, "ours (base)")] == [
        "ours (base)",
        None,
        None,
    ]


def test_the_flag_applies_to_the_first_model_alone(make_pool, base, lora):
    pool = make_pool(model=[base, "smolvlm-256m"], adapter=str(lora))
    names = (base, f"{base} (base)", "smolvlm-256m")
    assert [pool.lineup.resolve(name).adapter for name in names] == [str(lora), None, None]
    assert pool.lineup.resolve(f"{base} (base)").source == pool.default_model() == base


def test_a_fine_tune_and_its_base_each_need_their_memory(make_pool, base, lora):
    settings = {"model": [base], "adapter": str(lora), "engine": "reference"}
    budget = 1.5 * make_pool(**settings).status(base).memory_gb
    pool = ModelRouter(Catalog.load(), Settings(device="cpu", memory_gb=budget, **settings))
    assert pool.fit_together(base, base) and not pool.fit_together(base, f"{base} (base)")


@pytest.mark.slow
def test_an_adapter_alone_brings_its_base_from_the_hub_and_then_starts_offline(
    make_pool, hub, base, lora
):
    expected = reply(make_pool(), str(lora)), reply(make_pool(), base)
    edit_json(lora / CONFIG, base_model_name_or_path="acme/base")
    hub.add("acme/base", miniature("qwen2_vl"))
    hub.add("acme/lora", lora)
    pool = make_pool(adapter="acme/lora")
    assert pool.default_model() == "acme/lora" and not pool.status("acme/lora").downloaded
    identity = pool.lineup.adapter_identity("acme/lora")
    assert WEIGHTS not in hub.fetched()
    assert (reply(pool, "acme/lora"), reply(pool, pool.lineup.base_name("acme/lora"))) == expected
    hub.go_down()
    later = make_pool(model="acme/lora")
    assert later.status("acme/lora").downloaded and reply(later, "acme/lora") == expected[0]
    assert later.lineup.adapter_identity("acme/lora") == identity != ""


@pytest.mark.slow
def test_pulling_fetches_every_file_of_the_adapter(make_pool, hub, lora):
    torch.save({}, lora / "non_lora_trainables.bin")
    edit_json(lora / CONFIG, base_model_name_or_path="acme/other")
    hub.add("acme/base", miniature("qwen2_vl"))
    hub.add("acme/lora", lora)
    entry = ModelEntry(name="ours", source="acme/base", adapter="acme/lora")
    for name in hub.repos["acme/base"]:
        hf_hub_download("acme/base", name)
    assert not downloads.is_downloaded(entry)
    downloads.pull(entry, print)
    assert downloads.is_downloaded(entry)
    assert {WEIGHTS, "non_lora_trainables.bin"} <= set(hub.fetched())
    assert "trained on acme/other, not acme/base" in make_pool(entry).backend("ours").spec.notes[0]


def test_a_base_recorded_as_a_cache_path_is_its_hub_id(make_pool, lora):
    cached = "/far/hub/models--acme--base-2b/snapshots/abc"
    edit_json(lora / CONFIG, base_model_name_or_path=cached, revision="v2")
    entry = make_pool().lineup.resolve(f"{lora} (base)")
    assert (entry.source, entry.revision, entry.adapter) == ("acme/base-2b", "v2", None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "names no base model; give the base as --model"),
        ({"base_model_name_or_path": "/far/qwen"}, "'/far/qwen', which is not here; give the"),
        ({"base_model_name_or_path": "acme/gone"}, "acme/gone is neither.*base as --model"),
        ({"peft_type": "IA3"}, "IA3.*only LoRA"),
        ({"trainable_token_indices": [1]}, "uses trainable_token_indices"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights loftq"),
    ],
)
def test_an_unusable_config_is_explained(make_pool, lora, changes, cause):
    edit_json(lora / CONFIG, **changes)
    pool = make_pool(adapter=str(lora))
    assert not pool.status(pool.default_model()).loaded
    with pytest.raises(UnusableModelError, match=cause):
        pool.backend(pool.default_model())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "adapter .*lora.* is neither a folder nor a Hub id"),
        (lambda folder: (folder / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda folder: (folder / CONFIG).write_text("{"), "not valid JSON"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda folder: (folder / WEIGHTS).write_text("version lfs"), "cut short or damaged"),
    ],
)
def test_a_broken_adapter_is_refused_and_its_base_still_opens(make_pool, base, lora, damage, cause):
    damage(lora)
    pool = make_pool(model=[base], adapter=str(lora))
    with pytest.raises(UnusableModelError, match=cause):
        pool.backend(base)
    assert pool.backend(f"{base} (base)").spec.family == "Qwen2-VL"


def test_adapters_are_neither_stacked_nor_sent_to_a_server(make_pool, trained, lora):
    with pytest.raises(UnusableModelError, match="is itself an adapter"):
        make_pool(model=[str(lora)], adapter=str(trained)).backend(str(lora))
    remote = ModelEntry(name="far", source="m", server="http://127.0.0.1:1/v1")
    with pytest.raises(InputError, match="cannot change a model on a server"):
        make_pool(remote, model=["far"], adapter=str(lora))


def test_the_identity_follows_the_adapters_contents(make_pool, hub, base, trained, lora):
    pool = make_pool(model=[base], adapter=str(lora))
    seen = [pool.lineup.adapter_identity(base)]
    assert pool.lineup.adapter_identity(str(trained)) == seen[0]
    edit_tensors(lora, lambda old: {name: 2 * tensor for name, tensor in old.items()})
    seen.append(pool.lineup.adapter_identity(base))
    edit_json(lora / CONFIG, lora_alpha=16)
    assert len({*seen, pool.lineup.adapter_identity(base), ""}) == 4
    for name in (f"{base} (base)", "smolvlm-256m", "mistyped"):
        assert pool.lineup.adapter_identity(name) == ""
    assert not hub.requests


@pytest.mark.parametrize(("places_pictures", "used"), [(True, True), (False, False)])
def test_a_chat_template_is_the_adapters_if_it_places_pictures(
    make_pool, lora, places_pictures, used
):
    own = (miniature("qwen2_vl") / "chat_template.jinja").read_text()
    own = own.replace("Be helpful", "Read invoices") if places_pictures else "Read invoices"
    (lora / "chat_template.jinja").write_text(own)
    assert ("Read invoices" in make_pool().backend(str(lora)).prepare(ASKED).prompt) == used


@pytest.mark.slow
def test_the_yardstick_runs_the_fine_tune_too(make_pool, base, lora):
    settings = Settings(device="cpu", model=[base], adapter=str(lora))
    model = PlainModel(settings, "float32", Progress(base, lambda _: None))
    plain = model.answer(picture().image, ["What?"], "low", 6)
    model.close()
    assert list(plain.token_ids) == reply(make_pool(dtype="float32"), str(lora))


@pytest.mark.slow
def test_an_entry_has_its_own_quantisation(make_pool, base, lora):
    entries = [
        ModelEntry(name=rounding, source=base, adapter=str(lora), quantize=rounding)
        for rounding in ("none", "int8", "int4")
    ]
    pool = make_pool(*entries, dtype="float32")
    exact, rounded, untuned = (
        Answer(list(pool.backend(name).stream(ASKED))) for name in ("none", "int8", "int8 (base)")
    )
    assert rounded.ids[0] == exact.ids[0] and rounded.ids != untuned.ids
    assert 0 < abs(rounded.logprobs[0] - exact.logprobs[0]) < 0.3
    assert [pool.status(name).quantize for name in ("none", "int8 (base)")] == ["none", "int8"]
    assert make_pool(*entries, quantize="none").status("int8").quantize == "none"
    assert make_pool(*entries, quantize="int8").status("none").quantize == "none"
    assert "needs a CUDA GPU" in pool.status("int4").notes[0]
    with pytest.raises(InputError, match='int4 has quantize = "int4" in the catalog'):
        pool.backend("int4")
