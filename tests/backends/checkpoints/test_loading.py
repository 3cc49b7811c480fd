import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, LlavaForConditionalGeneration, Qwen2VLConfig
from transformers.integrations.accelerate import _get_device_map, compute_module_sizes
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from tests.support.engine import Engine
from tests.support.generation import new_model, picture, request, run, user
from tests.support.hosting import copy_of, edit_json
from tests.support.miniatures import ARCHITECTURES, GENERIC, miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.checkpoints.loading import LoadPlan, device_arguments, load_model
from vlm_demo.backends.local.jobs import explain
from vlm_demo.backends.local.machine.hardware import FLASH, GB, SDPA, Choice
from vlm_demo.backends.local.machine.placement import Footprint, Placement, placements
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.errors import ModelError, UnusableModelError

ON_CPU = Placement({"cpu": GB}, 0)
SILENT = Progress("tiny", lambda _: None)


def load(folder, dtype="float32", attention=SDPA, placement=ON_CPU, progress=SILENT):
    return load_model(folder, LoadPlan(placement, dtype, Choice(attention)), progress)


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def change_weights(folder, change):
    weights = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(weights, next(key for key in weights if "projector" in key))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *GENERIC])
def test_loading_matches_transformers_without_touching_the_default_dtype(architecture, monkeypatch):
    folder = miniature(architecture)
    plain = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    monkeypatch.setattr(torch, "set_default_dtype", lambda _: pytest.fail("affects other threads"))
    loaded = load(folder, "bfloat16")
    torch.testing.assert_close(tensors(loaded.model), tensors(plain), rtol=0, atol=0)
    assert loaded.notes == ()


def test_float32_holds_throughout_whatever_the_checkpoint_says(tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    parts = {key: config[key] | {"dtype": "float16"} for key in ("text_config", "vision_config")}
    edit_json(folder / "config.json", dtype="bfloat16", **parts)
    change_weights(folder, lambda w, _: w.update({key: t.half() for key, t in w.items()}))
    assert {parameter.dtype for parameter in load(folder).model.parameters()} == {torch.float32}


def test_simultaneous_loads_keep_their_own_dtypes():
    folder, dtypes = miniature("llava"), ["bfloat16", "float32", "float16"]
    start = threading.Barrier(len(dtypes))

    def dtypes_after_loading(dtype):
        start.wait()
        return {parameter.dtype for parameter in load(folder, dtype).model.parameters()}

    with ThreadPoolExecutor(len(dtypes)) as threads:
        found = list(threads.map(dtypes_after_loading, dtypes))
    assert found == [{getattr(torch, dtype)} for dtype in dtypes]
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights, key: weights.pop(key), "missing from its weights"),
        (lambda weights, key: weights.update({key: torch.ones(3)}), "not of the shape"),
    ],
)
def test_a_model_never_runs_with_random_tensors(tmp_path, change, message):
    folder = change_weights(copy_of("llava", tmp_path / "model"), change)
    with pytest.raises(UnusableModelError, match=f"1 tensor is {message}.*projector"):
        load(folder)


def test_a_missing_meta_kernel_brings_in_the_rest_of_torch(tmp_path, monkeypatch):
    folder, read = miniature("llava"), AutoModelForImageTextToText.from_pretrained
    (tmp_path / "late_kernels.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "_META_KERNELS", "late_kernels")

    def needing_them(*arguments, **options):
        if "late_kernels" not in sys.modules:
            raise NotImplementedError("aten::fancy: attempted to run with Meta tensors")
        return read(*arguments, **options)

    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", needing_them)
    assert load(folder).model.config.model_type == "llava"


def test_unused_tensors_are_noted(tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    change_weights(folder, lambda weights, _: weights.update({"value_head": torch.ones(3)}))
    assert "value_head" in load(folder).notes[0]


@pytest.mark.parametrize("damage", [b"PK\x03\x04 cut short", b"<html>Not found</html>"])
def test_damaged_bin_weights_are_explained(tmp_path, damage):
    folder = copy_of("llava", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(damage)
    with pytest.raises(ModelError, match=r"^tiny could not be loaded.*damaged") as refusal:
        load(folder)
    assert "weights_only" not in str(refusal.value)


def test_loading_reports_progress_and_can_be_called_off():
    reports = []
    progress = Progress("tiny", reports.append, wanted=lambda: len(reports) < 3)
    with pytest.raises(Abandoned):
        load(miniature("llava"), progress=progress)
    assert reports[:2] == ["Loading tiny", "Loading tiny: 0%"]
    assert load(miniature("llava")).device == "cpu"


def test_sdpa_takes_over_when_transformers_rejects_flash_attention(hub):
    loaded = load(miniature("llava"), "bfloat16", FLASH)
    assert loaded.attention.value == loaded.model.config._attn_implementation == SDPA
    assert "flash-attn is installed, but" in loaded.attention.notes[0]


def test_a_model_that_has_no_sdpa_gets_its_own_attention(monkeypatch):
    monkeypatch.setattr(LlavaForConditionalGeneration, "_supports_sdpa", False)
    assert load(miniature("llava")).attention.value == "eager"


class Int8Quantiser(Bnb8BitHfQuantizer):
    """transformers' own margin, without bitsandbytes: the language layers take a byte a weight."""

    def __init__(self):
        pass

    def param_needs_quantization(self, model, name, **_):
        return "language_model.layers" in name and name.endswith("_proj.weight")

    def validate_environment(self, **_):
        pass


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_transformers_finds_room_wherever_a_spread_model_was_said_to_fit(quantize, tmp_path):
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
    (config := Qwen2VLConfig(text_config=text)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    quantiser = Int8Quantiser() if quantize == "int8" else None
    sizes, _ = compute_module_sizes(model, quantiser, only_modules=False)
    footprint = Footprint.estimate(model.num_parameters(), "bfloat16", quantize)
    for cards in [(10, 10), (12, 8), (8, 12), (8, 8, 8)]:
        scale = GB if quantiser else 1.45 * GB
        [placement] = placements(footprint, {f"cuda:{i}": scale * n for i, n in enumerate(cards)})
        plan = LoadPlan(placement, "bfloat16", Choice(SDPA), quantize=quantize)
        found = _get_device_map(model, **device_arguments(tmp_path, plan), hf_quantizer=quantiser)
        assert {f"cuda:{index}" for index in found.values()} == placement.weights.keys()
        for device, most in placement.weights.items():
            assert sum(sizes[name] for name, i in found.items() if f"cuda:{i}" == device) <= most


@pytest.mark.parametrize(
    "text",
    [
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp"'
        ":1165, please report a bug to PyTorch.",
        "NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED at"
        ' "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1135, please report a bug to PyTorch.',
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
        "Invalid buffer size: 14.00 GiB",
    ],
)
def test_running_out_of_memory_is_recognised_in_other_words(text):
    assert "ran out of memory; use a lower" in str(explain("tiny", RuntimeError(text)))


def test_a_fault_that_outlasts_its_request_advises_a_restart():
    error = torch.AcceleratorError("CUDA error: device-side assert triggered")
    assert str(explain("tiny", error)).endswith("triggered; restart vlm-demo.")


@pytest.mark.slow
def test_a_last_vision_layer_that_overflows_float16_still_gives_an_answer():
    def overflowing(model):
        last = model.model.visual.blocks[-1]
        last.attn.proj.bias.data[0] = last.mlp.down_proj.bias.data[0] = 40_000
        return model

    asked, folder = request(user(picture(), "What?")), miniature("qwen2_5_vl")
    with pytest.raises(ModelError, match="not finite"):
        run("qwen2_5_vl", asked, overflowing(new_model("qwen2_5_vl", dtype=torch.float16)))
    exact = run("qwen2_5_vl", asked, overflowing(load(folder).model))
    asked = replace(asked, forced_tokens=tuple(exact.ids))
    by_reference = run("qwen2_5_vl", asked, overflowing(load(folder, "float16").model))
    by_engine = Engine("qwen2_5_vl", overflowing(load(folder, "float16").model)).answer(asked)
    for answer in (by_reference, by_engine):
        assert answer.logprobs == pytest.approx(exact.logprobs, abs=0.05)


def test_a_spread_model_that_spills_to_disk_is_refused(monkeypatch):
    model = load(miniature("llava")).model
    model.hf_device_map = {"model": 0, "lm_head": "disk"}
    report = {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": []}
    monkeypatch.setattr(loading.devices, "prepare_devices", lambda *_: None)
    monkeypatch.setattr(loading, "_read", lambda *_: (model, report, Choice(SDPA)))
    with pytest.raises(ModelError, match="out of memory while loading on cuda:0, cuda:1"):
        load(miniature("llava"), placement=Placement({"cuda:0": GB, "cuda:1": GB}, 0))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_model_spreads_over_two_gpus():
    folder = miniature("qwen2_vl")
    size = (folder / "model.safetensors").stat().st_size
    placement = Placement({"cuda:0": size // 2, "cuda:1": size}, 0)
    model = load(folder, placement=placement).model
    assert {str(parameter.device) for parameter in model.parameters()} == {"cuda:0", "cuda:1"}
