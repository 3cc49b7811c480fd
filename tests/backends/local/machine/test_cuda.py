"""What is set up for CUDA, tried on the CPU against the rules by which torch picks a kernel."""

import pytest
import torch
from torch.nn import functional

from tests.support.engine import Engine, assert_same
from tests.support.generation import new_model, picture, request, run, user
from vlm_demo.backends.checkpoints.loading import Loaded
from vlm_demo.backends.local import runners
from vlm_demo.backends.local.engine import scheduler
from vlm_demo.backends.local.load_planning import Setup
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import FLASH, GB, SDPA, Choice, Gpu, Hardware
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.core.settings import Settings

T4 = Hardware("cuda", False, (Gpu(0, "T4", 16 * GB, (7, 5)),))
H100 = Hardware("cuda", True, (Gpu(0, "H100", 80 * GB, (9, 0)),))
ASKED = request(user(picture(), "word " * 30))


@pytest.fixture
def attended(monkeypatch):
    """The mask of each attention, which fails unless the memory-efficient kernel would take it."""
    masks, attend = [], functional.scaled_dot_product_attention

    def efficient_only(query, key, value, attn_mask=None, *more, **options):
        tensors = (query, key, value)
        assert {t.dim() for t in tensors} == {4} and {t.stride(-1) for t in tensors} == {1}
        assert query.shape[:2] == key.shape[:2] == value.shape[:2], "grouped heads"
        masks.append(attn_mask)
        return attend(*tensors, attn_mask, *more, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", efficient_only)
    return masks


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava", "smolvlm"])
def test_before_ampere_neither_engine_needs_memory_that_is_square_in_the_prompt(
    architecture, monkeypatch, request
):
    expected = run(architecture, ASKED)
    masks, model = request.getfixturevalue("attended"), new_model(architecture)
    with pytest.raises(AssertionError, match="grouped heads"):
        run(architecture, ASKED, model)
    loaded, placement = Loaded(model, "cuda:0", Choice(SDPA)), Placement({"cuda:0": GB}, 0)
    setup = Setup(T4, Choice("float32"), Choice(SDPA), Choice("reference"), "none")
    runners.host(None, lambda: loaded, setup, placement, Settings(), None)
    assert_same(run(architecture, ASKED, model), expected)
    assert not any(mask is not None for mask in masks)
    monkeypatch.setattr(scheduler, "_CPU_CHUNK_TOKENS", 32)
    assert_same(Engine(architecture).answer(ASKED), expected)
    assert max(len(mask) for mask in masks if mask is not None) == 32


def test_a_yardstick_sets_flash_attention_aside_and_brings_it_back():
    model = new_model("qwen2_vl")
    model.config._attn_implementation = {"": FLASH, "text_config": FLASH, "vision_config": "eager"}
    parts = model, model.get_decoder(), model.get_encoder(modality="image")
    with devices.portable_attention(model):
        assert [part.config._attn_implementation for part in parts] == [SDPA, SDPA, "eager"]
    assert [part.config._attn_implementation for part in parts] == [FLASH, FLASH, "eager"]


def test_heads_share_their_keys_wherever_the_flash_kernel_runs(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    assert not devices.lacks_grouped_attention(H100, "bfloat16")
    assert not devices.lacks_grouped_attention(Hardware("cpu", False), "float32")
    assert devices.lacks_grouped_attention(T4, "float16")
    assert devices.lacks_grouped_attention(H100, "float32")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    assert devices.lacks_grouped_attention(H100, "bfloat16")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cudnn_attention_is_off_and_float32_means_float32(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    devices.prepare_devices(["cpu"], dtype)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cudnn.allow_tf32 == (dtype != torch.float32)
