import json

import pytest

from tests.support.hosting import answer, copy_of, edit_json, question
from tests.support.miniatures import miniature
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError

PICTURE = question(colour="red")


@pytest.fixture
def tuned(tmp_path):
    """A checkpoint as a trainer leaves it, without picture settings."""
    folder = copy_of("llava", tmp_path / "tuned")
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    return folder


def prepared_by_the_base(pool):
    return pool.backend(str(miniature("llava"))).prepare(PICTURE)


def test_the_base_named_in_the_config_lends_its_processor(make_pool, tuned):
    base = str(miniature("llava"))
    edit_json(tuned / "config.json", _name_or_path=base)
    pool = make_pool()
    backend = pool.backend(str(tuned))
    assert answer(backend, PICTURE) == answer(pool.backend(base), PICTURE)
    assert f"processor of its base, {base}" in backend.spec.notes[0]


def test_the_model_cards_matching_base_lends_its_processor_offline_too(make_pool, hub, tuned):
    hub.add("acme/text", miniature("llava"), **{"config.json": b'{"model_type": "llama"}'})
    hub.add("acme/base", miniature("llava"))
    (tuned / "README.md").write_text("---\nbase_model: [acme/text, acme/base]\n---\n")
    for _ in ("online", "offline"):
        pool = make_pool()
        backend = pool.backend(str(tuned))
        assert "acme/base" in backend.spec.notes[0]
        assert backend.prepare(PICTURE) == prepared_by_the_base(pool)
        assert "model.safetensors" not in hub.fetched()
        hub.go_down()


def test_a_fine_tune_keeps_the_parts_that_it_has(make_pool, tuned):
    edit_json(tuned / "config.json", _name_or_path=str(miniature("llava")))
    template = tuned / "chat_template.jinja"
    template.write_text("Tuned. " + template.read_text())
    assert "Tuned. " in make_pool().backend(str(tuned)).prepare(PICTURE).prompt


def test_the_catalog_can_name_the_processor(make_pool, tuned):
    for path in (*tuned.glob("tokenizer*"), *tuned.glob("chat_template*")):
        path.unlink()
    pool = make_pool(ModelEntry(name="mine", source=str(tuned), processor=str(miniature("llava"))))
    assert pool.backend("mine").prepare(PICTURE) == prepared_by_the_base(pool)
    assert "uses the processor of" in pool.status("mine").notes[0]


def test_a_processor_of_another_family_is_refused(make_pool, tuned):
    entry = ModelEntry(name="mine", source=str(tuned), processor=str(miniature("qwen2_vl")))
    with pytest.raises(UnusableModelError, match="qwen2_vl model; name one of type llava"):
        make_pool(entry).backend("mine")


@pytest.mark.parametrize("base", [None, "/a/cluster/far/away", "acme/deleted"])
def test_with_no_usable_base_the_error_says_how_to_name_one(make_pool, tuned, base):
    edit_json(tuned / "config.json", _name_or_path=base)
    (tuned / "README.md").write_text("---\nbase_model: [unclosed\n---\n")
    with pytest.raises(UnusableModelError, match=r'no picture settings.*processor = ".*--catalog'):
        make_pool().backend(str(tuned))


def test_a_template_is_required_but_may_be_the_tokenizers(make_pool, tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    pool = make_pool()
    with pytest.raises(UnusableModelError, match="no chat template"):
        pool.backend(str(folder))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    assert pool.backend(str(folder)).prepare(PICTURE) == prepared_by_the_base(pool)


def test_a_damaged_tokenizer_is_explained_in_one_line(make_pool, tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(UnusableModelError, match=r"^The processor of .* cannot be read.*again\.$"):
        make_pool().backend(str(folder))


@pytest.mark.parametrize("trusted", [False, True])
def test_a_checkpoints_code_runs_only_when_trusted(make_pool, tmp_path, monkeypatch, trusted):
    from transformers import dynamic_module_utils
    from transformers.models.auto import PROCESSOR_MAPPING

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(PROCESSOR_MAPPING, "_extra_content", {})
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted on the terminal"))
    folder, trace = copy_of("llava", tmp_path / "model"), tmp_path / "it-ran"
    (folder / "own.py").write_text(
        "from transformers import LlavaProcessor\n"
        f"open({json.dumps(str(trace))}, 'w').close()\n"
        "class OwnProcessor(LlavaProcessor): pass\n"
    )
    edit_json(
        folder / "processor_config.json",
        processor_class="OwnProcessor",
        auto_map={"AutoProcessor": "own.OwnProcessor"},
    )
    pool = make_pool(trust_remote_code=trusted)
    if trusted:
        assert pool.backend(str(folder)).prepare(PICTURE).prompt_tokens > 0
    else:
        with pytest.raises(UnusableModelError, match="VLM_DEMO_TRUST_REMOTE_CODE"):
            pool.backend(str(folder))
    assert trace.exists() == trusted


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "next_month"}, "does not know; upgrade transformers"),
        ({"model_type": "clip"}, "clip model, which transformers cannot run from pictures"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
        (
            {"model_type": "clip", "auto_map": {"AutoModelForImageTextToText": "own.Model"}},
            "--trust-remote-code",
        ),
        ({"quantization_config": {"quant_method": "aqlm"}}, "needs a package: .*aqlm"),
    ],
)
def test_a_model_that_cannot_run_is_refused_from_its_config(make_pool, tmp_path, change, reason):
    folder = copy_of("llava", tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(ModelError, match=reason):
        make_pool().backend(str(folder))
