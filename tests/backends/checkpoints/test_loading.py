import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.support.hosting import copy_of, edit_json
from tests.support.miniatures import ARCHITECTURES, miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.checkpoints.loading import LoadPlan, device_arguments, load_model
from vlm_demo.backends.machine.hardware import FLASH, GB, SDPA, Choice
from vlm_demo.backends.machine.placement import Placement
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


@pytest.mark.parametrize(
    "architecture",
    [a if a == "qwen2_vl" else pytest.param(a, marks=pytest.mark.slow) for a in ARCHITECTURES],
)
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


def test_unused_tensors_are_noted(tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    change_weights(folder, lambda weights, _: weights.update({"value_head": torch.ones(3)}))
    assert "value_head" in load(folder).notes[0]


def test_damaged_bin_weights_are_explained(tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ModelError, match=r"^tiny could not be loaded.*damaged"):
        load(folder)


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


def test_a_spread_model_is_offered_gpus_only():
    arguments = device_arguments(Placement({"cuda:2": 9 * GB, "cuda:0": 8 * GB}, GB))
    assert arguments["max_memory"] == {2: 9 * GB, 0: 8 * GB}


def test_a_spread_model_that_spills_to_disk_is_refused(monkeypatch):
    model = load(miniature("llava")).model
    model.hf_device_map = {"model": 0, "lm_head": "disk"}
    report = {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": []}
    monkeypatch.setattr(loading, "_from_pretrained", lambda *_: (model, report))
    with pytest.raises(ModelError, match="out of memory while loading on cuda:0, cuda:1"):
        load(miniature("llava"), placement=Placement({"cuda:0": GB, "cuda:1": GB}, 0))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_model_spreads_over_two_gpus():
    folder = miniature("qwen2_vl")
    size = (folder / "model.safetensors").stat().st_size
    placement = Placement({"cuda:0": size * 3 // 4, "cuda:1": size}, 0)
    model = load(folder, placement=placement).model
    assert {str(parameter.device) for parameter in model.parameters()} == {"cuda:0", "cuda:1"}
