import copy
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForImageTextToText

from tests.support.engine import DEVICES, Engine, assert_same, scores
from tests.support.generation import clip, model_of, new_model, picture, request, run, user
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.local.engine import kernels
from vlm_demo.backends.local.engine.kernels import Int8Linear, Kernels, choose_kernels
from vlm_demo.backends.local.machine.devices import discard

pytestmark = pytest.mark.slow

ASKED = request(user(picture(), clip(2), "What is this?"), top_logprobs=2, max_tokens=4)
ALL_FAST = Kernels(packed_text=True, packed_vision=True, blocked_vision_attention=True)

needs_packing = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def gap(answer, expected):
    """The mean difference in log-probability, which a wrong kernel takes well past 1."""
    assert answer.ids == expected.ids
    return (torch.tensor(scores(answer)) - torch.tensor(scores(expected))).abs().mean()


def forced(architecture):
    expected = run(architecture, ASKED)
    return replace(ASKED, forced_tokens=tuple(expected.ids)), expected


@needs_packing
def test_kernels_suit_the_device_and_the_dtype():
    assert choose_kernels("cpu", torch.float32, False, False) == Kernels(packed_text=True)
    assert choose_kernels("cpu", torch.float32, True, False) == Kernels(packed_text=True)
    assert choose_kernels("cpu", torch.float32, False, True).direct_int8
    assert choose_kernels("cpu", torch.bfloat16, False, False) == Kernels()
    assert choose_kernels("cpu", torch.bfloat16, True, False).blocked_vision_attention
    assert choose_kernels("cuda", torch.bfloat16, True, False) == Kernels()


@needs_packing
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_fast_layer_gives_the_references_answer_in_float32(architecture):
    assert_same(Engine(architecture, kernels=ALL_FAST).answer(ASKED), run(architecture, ASKED))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "llava", "llava_onevision", "idefics3"])
def test_bfloat16_stays_close(architecture, device):
    asked, expected = forced(architecture)
    engine = Engine(architecture, new_model(architecture, dtype=torch.bfloat16), device=device)
    assert 0 < gap(engine.answer(asked), expected) < 0.15


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["qwen2_vl", "smolvlm"])
def test_int8_stays_close_and_leaves_the_vision_tower_alone(architecture, dtype):
    asked, expected = forced(architecture)
    chosen = choose_kernels("cpu", dtype, dtype == torch.bfloat16, int8=True)
    engine = Engine(architecture, new_model(architecture, dtype=dtype), chosen)
    assert 1e-3 < gap(engine.answer(asked), expected) < 0.2
    plain = Engine(architecture, new_model(architecture, dtype=dtype), replace(chosen, int8=False))
    view = engine.family.prompt(asked).views[0]
    with torch.inference_mode():
        rounded, whole = (e.family.encode(e.model, view).embeddings for e in (engine, plain))
    assert torch.equal(rounded, whole)


@pytest.mark.parametrize("fault", [AttributeError, RuntimeError, None])
def test_missing_or_wrong_private_operators_have_stand_ins(monkeypatch, fault):
    def broken(first, *_):
        if fault:
            raise fault
        return torch.zeros_like(first)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", broken, raising=False)
    monkeypatch.setattr(torch, "_weight_int8pack_mm", broken, raising=False)
    plain, int8 = (choose_kernels("cpu", torch.float32, False, int8) for int8 in (False, True))
    assert (plain, int8) == (Kernels(), Kernels(int8=True))
    asked, expected = forced("qwen3_vl")
    assert_same(Engine("qwen3_vl", kernels=plain).answer(ASKED), expected)
    assert gap(Engine("qwen3_vl", kernels=int8).answer(asked), expected) < 0.2


@pytest.mark.parametrize("inputs", [64, 72])
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_int8_products_of_any_shape_and_scale(monkeypatch, rows, inputs):
    monkeypatch.setattr(kernels, "_BLOCK_VALUES", 1000)
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(37, inputs, generator=random) * torch.logspace(-3, 3, 37)[:, None]
    weight[3] = 0
    bias, batch = weight[:, 0].clone(), torch.randn(rows, inputs, generator=random)
    error = Int8Linear(weight, bias, direct=True)(batch) - functional.linear(batch, weight, bias)
    assert (error.abs() <= 0.05 * weight.norm(dim=1)).all()


@pytest.mark.parametrize("length", [7, 150])
def test_attention_in_blocks_is_attention(monkeypatch, length):
    monkeypatch.setattr(kernels, "_BLOCK_VALUES", 1000)
    heads = torch.randn(3, 5, length, 8, generator=torch.Generator().manual_seed(0))
    expected = functional.scaled_dot_product_attention(*heads, scale=0.3).transpose(0, 1)
    torch.testing.assert_close(kernels.attend_in_blocks(*heads, 0.3), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 32},
        {"model_type": "mistral", "sliding_window": 8192, "hidden_act": "gelu"},
        {"model_type": "qwen3", "num_key_value_heads": 1},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    ],
)
def test_other_language_models(changes):
    saved = model_of("llava").config.to_dict()
    saved["text_config"] |= changes
    saved["tie_word_embeddings"] = tied = "tie_word_embeddings" in changes
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(type(model_of("llava").config)(**saved))
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "norm" in name:
                parameter.data += torch.randn_like(parameter) / 4
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    expected = run("llava", ASKED, copy.deepcopy(model).eval())
    assert_same(Engine("llava", model.eval()).answer(ASKED), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only done on Linux")
def test_a_discarded_weight_leaves_memory_and_its_neighbours_do_not_change(tmp_path):
    save_file({name: torch.ones(10_000_001) for name in "abc"}, tmp_path / "weights")
    weights = load_file(tmp_path / "weights")
    for weight in weights.values():
        weight += 1
    before = psutil.Process().memory_info().rss
    discard(weights["b"])
    assert before - psutil.Process().memory_info().rss > 30e6
    assert (weights["a"] == 2).all() and (weights["c"] == 2).all()
