"""An adapter, merged or not, gives peft's own log-probabilities, or is refused by name."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.adapters import WEIGHTS, edit_tensors, renamed, save_adapter
from tests.support.engine import Engine
from tests.support.generation import Answer, family_of, noise, request, user
from tests.support.hosting import answer, copy_of, edit_json
from tests.support.miniatures import miniature
from tests.support.original_llava import save_original
from vlm_demo.backends.checkpoints import adapters
from vlm_demo.backends.checkpoints.loading import LoadPlan, load_model
from vlm_demo.backends.checkpoints.merging import apply_adapter
from vlm_demo.backends.checkpoints.unmerged import Unmerged
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.local.engine import kernels
from vlm_demo.backends.local.engine.decoder import missing_part
from vlm_demo.backends.local.machine.hardware import GB, SDPA, Choice, Hardware
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.progress import Progress
from vlm_demo.core.errors import ModelError, UnusableModelError
from vlm_demo.core.events import Token

pytestmark = pytest.mark.slow

PICTURE = noise((336, 336))
QUIET = Progress("tiny", lambda _: None)
IDS = torch.arange(40, 60)[None]
ASKED = request(user(Picture(PICTURE), "What?"), detail="high", max_tokens=4)
PROJECTIONS = ["q_proj", "v_proj"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return save_adapter(folder, miniature("qwen2_vl"), target_modules=PROJECTIONS).folder


def load(base, adapter=None, dtype="float32", merge=True):
    found = adapter and adapters.fetch(str(adapter))
    plan = LoadPlan(Placement({"cpu": GB}, 0), dtype, Choice(SDPA), adapter=found, merge=merge)
    return load_model(base, plan, QUIET)


@cache
def inputs_for(base):
    content = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "What?"}]
    return AutoProcessor.from_pretrained(base).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@torch.no_grad()
def assert_as_peft(base, adapter, inputs=None):
    inputs = inputs or inputs_for(base)
    expected = adapter.model(**inputs).logits
    for merge in (True, False):
        found = load(base, adapter.folder, merge=merge).model(**inputs).logits
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


def greedy_logprobs(model, base):
    steps = model.generate(
        **inputs_for(base),
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(steps.logits).log_softmax(-1).max(-1)


# The other architectures are tried unmerged, below.
@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_next"])
def test_both_engines_answer_as_peft_does_and_unlike_the_base(architecture, tmp_path, make_pool):
    base = miniature(architecture)
    adapter = save_adapter(tmp_path / "lora", base)
    expected = greedy_logprobs(adapter.model, base)
    for engine in ("reference", "fast"):
        pool = make_pool(
            model=[str(base)], adapter=str(adapter.folder), engine=engine, dtype="float32"
        )
        tuned = Answer(list(pool.backend(str(base)).stream(ASKED)))
        assert pool.status(str(base)).engine == engine
        assert tuned.ids == expected.indices.tolist()
        assert tuned.logprobs == pytest.approx(expected.values.tolist(), abs=2e-3)
    plain = Answer(list(pool.backend(f"{base} (base)").stream(ASKED)))
    assert plain.logprobs != pytest.approx(tuned.logprobs, abs=0.05)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": PROJECTIONS, "use_dora": True},
        {"use_dora": True, "init_lora_weights": "pissa", "bias": "all"},
        {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"layers.1.mlp.up_proj": 32},
        },
        {"target_modules": PROJECTIONS, "lora_bias": True},
        {"target_modules": PROJECTIONS, "modules_to_save": ["merger", "lm_head", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head", "patch_embed.proj"]},
        {"target_modules": PROJECTIONS, "init_lora_weights": "olora"},
    ],
    ids=str,
)
def test_each_kind_of_lora_matches_peft(config, tmp_path):
    base = miniature("qwen2_vl")
    assert_as_peft(base, save_adapter(tmp_path, base, **config))


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_tied_embeddings_change_together_only_if_they_were_trained_so(config, tmp_path):
    base = copy_of("qwen2_vl", tmp_path / "base")
    model = AutoModelForImageTextToText.from_pretrained(miniature("qwen2_vl"))
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(base)
    untuned = load(base).model
    assert untuned.lm_head.weight is untuned.get_input_embeddings().weight
    assert_as_peft(base, save_adapter(tmp_path / "lora", base, **config), {"input_ids": IDS})


def test_added_tokens_come_with_their_embeddings(tmp_path, make_pool):
    base = miniature("qwen2_vl")
    tokenizer = AutoProcessor.from_pretrained(base).tokenizer
    tokenizer.add_tokens(["<total>"])
    new = len(tokenizer) - 1
    adapter = save_adapter(tmp_path / "lora", base, tokens=new + 1)
    tokenizer.save_pretrained(adapter.folder)
    assert_as_peft(base, adapter, {"input_ids": torch.tensor([[40, new, 41]])})

    pool, name = make_pool(adapter=str(adapter.folder)), str(adapter.folder)
    asked = request(user("<total>"))
    tuned, plain = (pool.backend(n).prepare(asked).prompt_tokens for n in (name, f"{name} (base)"))
    assert plain - tuned == len("<total>") - 1
    assert answer(pool.backend(name), asked)

    edit_tensors(adapter.folder, lambda old: {n: t for n, t in old.items() if "lora_" in n})
    with pytest.raises(UnusableModelError, match=f"{new + 1} tokens, and embeddings for only"):
        load(base, adapter.folder)


def test_embeddings_cut_down_to_the_tokenizer_match_peft(tmp_path):
    base = miniature("qwen2_vl")
    assert_as_peft(base, save_adapter(tmp_path, base, tokens=260), {"input_ids": IDS})


OLD_QWEN = {"model.language_model.": "model.", "model.visual.": "visual."}
OLD_LLAVA = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.": "",
}


@pytest.mark.parametrize(
    ("architecture", "moves"),
    [
        ("qwen2_vl", OLD_QWEN),
        ("gemma3", OLD_LLAVA),
        ("llava", {"model.vision_tower.": "model.vision_tower.vision_model."}),
    ],
)
def test_layer_names_from_older_transformers_are_mapped(architecture, moves, tmp_path):
    base = miniature(architecture)
    adapter = save_adapter(tmp_path, base, modules_to_save=["lm_head"])
    before = set(load_file(tmp_path / WEIGHTS))
    edit_tensors(tmp_path, lambda tensors: renamed(tensors, moves))
    assert set(load_file(tmp_path / WEIGHTS)) != before
    assert_as_peft(base, adapter)


Q = "base_model.model.model.language_model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t | {"custom_text_proj.lora_A.weight": t[A] + 1}, "unused, such as custom_text"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.lora_A.weight": t[A] + 1}, "unused"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": t[A] + 1}, "vector would go unused"),
        (lambda t: {n: t[n] for n in t if n != B}, r"lacks .*q_proj\.lora_B"),
        (lambda t: t | {A: torch.ones(4, 96)}, "is 4 × 96, where 4 × 64 is needed; .*trained on"),
        (lambda t: t | {"lm_head.weight": torch.ones(9, 96)}, "lm_head.weight is 9 × 96"),
        (lambda t: t | {A: t[A] * torch.nan}, "NaN"),
        (lambda t: {}, "no LoRA tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_in_full_is_refused(change, cause, trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, change)
    with pytest.raises(UnusableModelError, match=cause):
        load(miniature("qwen2_vl"), tmp_path)


def test_an_adapter_for_another_family_is_refused(tmp_path):
    save_adapter(tmp_path, miniature("qwen2_vl"), target_modules=["qkv", "q_proj"])
    with pytest.raises(UnusableModelError, match="would go unused"):
        load(miniature("llava"), tmp_path)


def test_a_merge_in_bfloat16_is_rounded_once(tmp_path):
    base, config = miniature("qwen2_vl"), {"target_modules": ["q_proj"]}
    save_adapter(tmp_path, base, **config)
    name = Q.removeprefix("base_model.model.")
    saved = load_file(tmp_path / WEIGHTS)
    start = load(base, dtype="bfloat16").model.get_submodule(name).weight
    loaded = load(base, tmp_path, "bfloat16")
    exact = start.float() + 2 * saved[B] @ saved[A]
    assert torch.equal(loaded.model.get_submodule(name).weight, exact.bfloat16())
    assert {weight.dtype for weight in loaded.model.parameters()} == {torch.bfloat16}
    assert loaded.notes == ()
    save_adapter(tmp_path / "untrained", base, strength=0, **config)
    assert "changes nothing" in load(base, tmp_path / "untrained").notes[0]


def test_an_adapter_that_rounding_would_lose_gives_what_peft_does_unmerged(tmp_path, make_pool):
    base = miniature("qwen2_vl")
    save_adapter(tmp_path, base, strength=1e-3, target_modules=r".*language_model.*_proj")
    rounded = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.bfloat16)
    unmerged = PeftModel.from_pretrained(rounded, tmp_path)
    expected = greedy_logprobs(unmerged, base)
    merged = greedy_logprobs(unmerged.merge_and_unload(), base)
    assert merged.values.tolist() != pytest.approx(expected.values.tolist(), abs=1e-3)
    asked = replace(ASKED, forced_tokens=tuple(expected.indices.tolist()))
    # The fast engine's own kernels round differently, with or without an adapter.
    for engine, tolerance in {"reference": 1e-4, "fast": 0.15}.items():
        pool = make_pool(
            model=[str(base)], adapter=str(tmp_path), engine=engine, dtype="bfloat16", probe=True
        )
        tuned = Answer(list(pool.backend(str(base)).stream(asked)))
        assert pool.status(str(base)).engine == engine
        assert tuned.logprobs == pytest.approx(expected.values.tolist(), abs=tolerance)


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "llava", "llava_onevision", "idefics3"])
def test_the_fast_engine_runs_an_unmerged_adapter_as_peft_does(architecture, tmp_path):
    base = miniature(architecture)
    adapter = save_adapter(tmp_path, base, target_modules=r".*(_proj|fc1|fc2|qkv|lm_head)")
    expected = greedy_logprobs(adapter.model, base)
    model = load(base, tmp_path, merge=False).model
    assert isinstance(model.lm_head, Unmerged) and not missing_part(model)
    usual = kernels.choose_kernels(Hardware("cpu", False), torch.float32)
    tuned = Engine(architecture, model, replace(usual, packed_vision=usual.packed_text)).answer(
        ASKED
    )
    assert tuned.ids == expected.indices.tolist()
    assert tuned.logprobs == pytest.approx(expected.values.tolist(), abs=2e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": r".*(_proj|lm_head)"},
        {"target_modules": r".*(q_proj|v_proj)", "use_dora": True},
        {"target_modules": ["lm_head"], "strength": 1e-4},  # far fainter than an 8-bit step
    ],
)
def test_an_adapter_has_its_whole_effect_in_8_bits(tmp_path, make_pool, config):
    base, tokens = miniature("qwen2_vl"), tuple(range(40, 72))
    adapter = save_adapter(tmp_path, base, **config)
    asked = replace(request(user("What?")), forced_tokens=tokens)
    ids = torch.tensor([[*family_of("qwen2_vl").prompt(asked).token_ids, *tokens[:-1]]])

    def by_peft():
        logits = adapter.model(input_ids=ids).logits[0, -len(tokens) :]
        return logits.log_softmax(-1)[range(len(tokens)), tokens]

    def by_engine(name):
        return torch.tensor(Answer(list(pool.backend(name).stream(asked))).logprobs)

    effect = by_peft()
    with adapter.model.disable_adapter():
        effect -= by_peft()
    pool = make_pool(model=[str(base)], adapter=str(tmp_path), probe=True)
    found = by_engine(str(base)) - by_engine(f"{base} (base)")
    assert pool.status(str(base)).quantize == "int8"
    assert (found - effect).norm() < 0.2 * effect.norm()  # both sides carry rounding noise


def test_an_adapter_that_is_trained_again_answers_the_next_question(tmp_path, make_pool):
    base, folder = miniature("qwen2_vl"), tmp_path / "lora"
    pool = make_pool(model=[str(base)], adapter=str(folder), dtype="float32")

    def assert_answers_as(adapter, backend=None):
        found = Answer(list((backend or pool.backend(str(base))).stream(ASKED))).logprobs
        assert found == pytest.approx(greedy_logprobs(adapter.model, base)[0].tolist(), abs=2e-3)

    first, held = save_adapter(folder, base), pool.backend(str(base))
    assert_answers_as(first)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:999])  # half saved
    assert_answers_as(first)
    assert_answers_as(save_adapter(folder, base, strength=0.2))
    assert_answers_as(first, held)


def test_a_run_that_began_with_one_adapter_never_loads_another(tmp_path, make_pool):
    save_adapter(tmp_path / "lora", base := miniature("qwen2_vl"))
    held = make_pool().backend(str(tmp_path / "lora"))
    save_adapter(tmp_path / "lora", base, strength=0.2)
    with pytest.raises(ModelError, match="has been saved anew"):
        answer(held)


class Rounded(torch.nn.Linear):
    """Stands for a bitsandbytes layer, which is also a subclass."""


@torch.no_grad()
def test_a_quantised_layer_keeps_its_weights_and_runs_the_lora_beside_them(tmp_path):
    adapter = save_adapter(tmp_path, miniature("qwen2_vl"))
    model = load(miniature("qwen2_vl")).model
    layer = model.get_decoder().layers[0].mlp.up_proj
    layer.__class__, before = Rounded, layer.weight.clone()
    apply_adapter(model, adapters.fetch(str(tmp_path)), QUIET)
    assert torch.equal(layer.weight, before)
    torch.testing.assert_close(model(IDS).logits, adapter.model(IDS).logits, rtol=0, atol=1e-3)


@torch.no_grad()
def test_an_adapter_beside_whole_weights_applies_only_when_named_and_only_once(tmp_path):
    base = copy_of("qwen2_vl", tmp_path / "both")
    adapter = save_adapter(base, miniature("qwen2_vl"))
    assert torch.equal(load(base).model(IDS).logits, load(miniature("qwen2_vl")).model(IDS).logits)
    assert_as_peft(base, adapter)


# The LLaVA authors' trainer

EXTRAS = "non_lora_trainables.bin"
AUTHORS = {
    "model.language_model.": "model.",
    "model.multi_modal_projector.linear_1.": "model.mm_projector.0.",
    "model.multi_modal_projector.linear_2.": "model.mm_projector.2.",
}


def save_as_the_authors_do(folder, original):
    adapter = save_adapter(
        folder,
        original.twin,
        target_modules=r".*language_model.*_proj",
        modules_to_save=["multi_modal_projector"],
    )
    tensors = renamed(load_file(folder / WEIGHTS), AUTHORS)
    torch.save({n: t for n, t in tensors.items() if "lora_" in n}, folder / "adapter_model.bin")
    torch.save({n: t for n, t in tensors.items() if "lora_" not in n}, folder / EXTRAS)
    (folder / WEIGHTS).unlink()
    shutil.copy(original.folder / "config.json", folder)
    edit_json(
        folder / "adapter_config.json",
        base_model_name_or_path=str(original.folder),
        modules_to_save=None,
    )
    return adapter


def leave_only_the_language_model(folder):
    (folder / "model.safetensors").rename(folder / WEIGHTS)
    edit_tensors(folder, lambda old: {n: t for n, t in old.items() if "mm_projector" not in n})
    (folder / WEIGHTS).rename(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))


@pytest.mark.parametrize("text_only_base", [False, True])
def test_the_tuned_projector_in_its_own_file_is_applied_too(text_only_base, tmp_path, make_pool):
    original = save_original(tmp_path)
    adapter = save_as_the_authors_do(tmp_path / "lora", original)
    asked = request(user(Picture(PICTURE), "What?"), top_logprobs=3)
    before = Answer(list(make_pool().backend(str(original.folder)).stream(asked)))
    if text_only_base:
        leave_only_the_language_model(original.folder)
    ours = load(original.folder, adapter.folder).model
    pixels = torch.linspace(-1, 1, 3 * 56 * 56).view(1, 3, 56, 56)

    def logits(model):
        ids = torch.tensor([[model.config.image_token_id] * 16 + [40, 41]])
        return model(input_ids=ids, pixel_values=pixels).logits

    torch.testing.assert_close(logits(ours), logits(adapter.model), rtol=0, atol=1e-3)
    pool = make_pool(engine="fast" if text_only_base else "reference")
    tuned = Answer(list(pool.backend(str(adapter.folder)).stream(asked)))
    assert tuned.of(Token) and tuned.logprobs != before.logprobs
    assert pool.status(str(adapter.folder)).loaded


def test_a_missing_projector_file_is_named(tmp_path, make_pool):
    adapter = save_as_the_authors_do(tmp_path / "lora", save_original(tmp_path))
    (adapter.folder / EXTRAS).unlink()
    with pytest.raises(UnusableModelError, match=f"lacks {EXTRAS}"):
        make_pool().backend(str(adapter.folder))


class NotATensor:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.parametrize("content", [{"a": NotATensor()}, [1, 2], {"a": 1}])
def test_a_pickle_gives_only_tensors(content, trained, tmp_path, capsys):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    torch.save(content, tmp_path / EXTRAS)
    with pytest.raises(UnusableModelError, match=f"{EXTRAS} .*more than named tensors"):
        load(miniature("qwen2_vl"), tmp_path)
    assert "unpickled" not in capsys.readouterr().out
