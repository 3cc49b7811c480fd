import copy
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForImageTextToText

from tests.support.engine import DEVICES, Engine, assert_same, scores
from tests.support.generation import clip, model_of, new_model, picture, request, run, user
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.local.engine import kernels, tower
from vlm_demo.backends.local.engine.kernels import Int8Linear, Kernels, choose_kernels
from vlm_demo.backends.local.engine.rounding import rounded_rows, rounded_weight
from vlm_demo.backends.local.machine.devices import detect_hardware, discard
from vlm_demo.backends.local.machine.hardware import Hardware

pytestmark = pytest.mark.slow

ASKED = request(user(picture(), clip(2), "What is this?"), top_logprobs=2, max_tokens=4)
OLD, NEW = Hardware("cpu", False), Hardware("cpu", True)
ALL_FAST = Kernels(packed_text=True, packed_vision=True, blocked_vision_attention=True)
WORKING = [torch.float32, *[torch.bfloat16] * detect_hardware("cpu").native_bfloat16]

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
    assert choose_kernels(OLD, torch.float32) == Kernels(packed_text=True)
    assert choose_kernels(NEW, torch.float32) == Kernels(packed_text=True)
    has_avx = "AVX" in torch.backends.cpu.get_cpu_capability()
    rounded = choose_kernels(OLD, torch.float32, may_round=True).int8_vision
    assert rounded == (torch.float32 if has_avx else None)
    assert choose_kernels(OLD, torch.bfloat16) == Kernels()
    assert choose_kernels(Hardware("cuda", True), torch.bfloat16, may_round=True) == Kernels()


@pytest.mark.parametrize(
    ("limit", "native", "blocked"),
    [("AVX2", False, False), ("avx512_core_bf16", True, True), ("DEFAULT", True, False)],
)
def test_a_limit_on_the_instruction_set_is_heeded(monkeypatch, limit, native, blocked):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": 1, "amx_bf16": 1})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    hardware = detect_hardware("cpu")
    assert hardware.native_bfloat16 == native
    monkeypatch.setattr(kernels, "_works", lambda *_: True)  # whatever this CPU can run
    assert choose_kernels(hardware, torch.bfloat16).blocked_vision_attention == blocked


@needs_packing
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_fast_layer_gives_the_references_answer_in_float32(architecture, monkeypatch):
    monkeypatch.setattr(tower, "_LEAST_BLOCKED", 0)
    assert_same(Engine(architecture, kernels=ALL_FAST).answer(ASKED), run(architecture, ASKED))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "llava", "llava_onevision", "idefics3"])
def test_bfloat16_stays_close(architecture, device):
    asked, expected = forced(architecture)
    engine = Engine(architecture, new_model(architecture, dtype=torch.bfloat16), device=device)
    assert 0 < gap(engine.answer(asked), expected) < 0.15


@needs_packing
@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "llava_onevision", "smolvlm"])
@pytest.mark.parametrize("working", WORKING)
def test_a_tower_in_8_bits_stays_close(architecture, working, tmp_path):
    for packed in (False, True):  # which rounds fewer layers, and must not read the other's copy
        chosen = Kernels(packed_vision=packed, int8_vision=working)
        engine = Engine(architecture, kernels=chosen, converted=tmp_path)
        view = engine.family.prompt(ASKED).views[0]
        with torch.inference_mode():
            models = engine.model, model_of(architecture)
            rounded, whole = (engine.family.encode(model, view).embeddings for model in models)
        assert (1e-5 if packed else 1e-4) < (rounded - whole).norm() / whole.norm() < 0.05


@pytest.mark.parametrize("architecture", ["llava_next", "llava_onevision", "smolvlm"])
def test_blank_tiles_are_read_once(architecture):
    noise, layers = picture((700, 700)).image, []
    (blank := Image.new("RGB", noise.size, "white")).paste(noise.crop((0, 0, 40, 40)))
    for page in (noise, blank):
        asked = request(user(Picture(page), "What?"), detail="high", top_logprobs=2, max_tokens=2)
        engine = Engine(architecture)
        assert_same(engine.answer(asked), run(architecture, asked))
        layers.append(engine.vision_layers)
    assert layers[1] < layers[0]


@pytest.mark.parametrize("fault", [AttributeError, RuntimeError, None])
def test_missing_or_wrong_private_operators_have_stand_ins(monkeypatch, fault):
    def broken(first, *_):
        if fault:
            raise fault
        return torch.zeros_like(first)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", broken, raising=False)
    monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", broken, raising=False)
    plain = choose_kernels(OLD, torch.float32, may_round=True)
    assert plain == Kernels()
    assert_same(Engine("qwen3_vl", kernels=plain).answer(ASKED), run("qwen3_vl", ASKED))


@needs_packing
@pytest.mark.parametrize("inputs", [256, 72])
@pytest.mark.parametrize("working", WORKING)
def test_8_bit_products_of_any_shape_and_scale(inputs, working):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(37, inputs, generator=random) * torch.logspace(-3, 3, 37)[:, None]
    rows = torch.randn(40, inputs, generator=random) * torch.logspace(-3, 3, 40)[:, None]
    weight[3] = rows[3] = 0
    bias = (weight[:, 0] * 1e-3).to(working).float()
    found = Int8Linear(*rounded_weight(weight), bias, working)(rows)
    error = found - functional.linear(rows, weight, bias)
    assert (
        error.abs() <= 0.06 * rows.norm(dim=1)[:, None] * weight.norm(dim=1) / inputs**0.5
    ).all()


@needs_packing
@pytest.mark.parametrize("working", WORKING)
def test_an_8_bit_product_with_its_gelu(working):
    weight, rows = torch.randn(2, 50, 256, generator=torch.Generator().manual_seed(0))
    weight, bias = weight / 16, rows[:, 0]
    found = Int8Linear(*rounded_weight(weight), bias, working, then_gelu=True)(rows)
    expected = functional.gelu(functional.linear(rows, weight, bias), approximate="tanh")
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_no_largest_value_wraps_around_in_bfloat16():
    largest = torch.linspace(1, 2, 129).bfloat16()[:, None]
    whole, _ = rounded_rows(torch.cat([largest, -largest, largest / 4], 1))
    assert whole[:, 0].min() > 250 and whole[:, 1].max() < 5


def test_no_pair_of_products_overflows_16_bits():
    weight = torch.randn(500, 256, generator=torch.Generator().manual_seed(0))
    pairs = rounded_weight(weight)[0].int().view(-1, 2)
    assert 30_000 < 255 * pairs.clamp(min=0).sum(1).max() < 2**15
    assert 255 * pairs.clamp(max=0).sum(1).min() >= -(2**15)


@needs_packing
def test_an_outlier_does_not_round_the_other_inputs_away():
    random = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(2, 50, 256, generator=random)
    rows[:, 7], weight[:, 7] = 100, 0
    error = Int8Linear(*rounded_weight(weight), None, torch.float32)(rows) - rows @ weight.T
    assert error.norm() < 0.1 * (rows @ weight.T).norm()  # 0.23 without the Hadamard matrix


@needs_packing
@pytest.mark.parametrize("length", [7, 150])
@pytest.mark.parametrize(("scale", "offset"), [(0.3, 0), (0.3, 300), (4, 0), (40, 0)])
def test_attention_in_blocks_is_attention(monkeypatch, length, scale, offset):
    """Also where the scores are all far from zero, or reach the shift and pass it."""
    monkeypatch.setattr(kernels, "_BLOCK_VALUES", 1000)
    heads = torch.randn(3, 5, length, 8, generator=torch.Generator().manual_seed(0))
    heads[1] += offset
    expected = functional.scaled_dot_product_attention(*heads.double(), scale=scale)
    found = kernels.attend_in_blocks(*heads, scale)
    bounds = {} if (scale, offset) == (0.3, 0) else {"rtol": 0, "atol": 2e-3}
    torch.testing.assert_close(found, expected.transpose(0, 1).float(), **bounds)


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
def test_other_language_models(changes, tmp_path):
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
    compiled = Engine("llava", copy.deepcopy(model).eval(), converted=tmp_path)
    assert gap(compiled.answer(replace(ASKED, forced_tokens=tuple(expected.ids))), expected) < 0.15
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
