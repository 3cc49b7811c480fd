import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import FLASH, GB, SDPA, Choice, Gpu, Hardware
from vlm_demo.core import cgroups

AMPERE = Hardware("cuda", True, (Gpu(0, "NVIDIA A10G", 24 * GB, (8, 6)),))
CPU = Hardware("cpu", False)


@pytest.fixture
def no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_has_nvidia_card", lambda: False)


@pytest.fixture
def install_flash_attn(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "flash_attn.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    yield install
    sys.modules.pop("flash_attn", None)


def test_a_machine_without_a_gpu_needs_no_explanation(no_accelerator):
    hardware = devices.detect_hardware("auto")
    assert (hardware.device, hardware.notes) == ("cpu", ())


def test_an_old_driver_is_named(no_accelerator, monkeypatch, recwarn):
    def complain():
        warnings.warn("CUDA initialization: the driver is too old (found 11040).", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", complain)
    hardware = devices.detect_hardware("auto")
    assert hardware.device == "cpu"
    assert "driver is too old (found 11040)" in hardware.notes[0]
    assert not recwarn


def test_a_cpu_only_build_is_named(no_accelerator, monkeypatch):
    monkeypatch.setattr(devices, "_has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "build of torch is for CPUs only" in devices.detect_hardware("auto").notes[0]


def test_a_gpu_that_fails_on_first_use_is_named(no_accelerator, monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: no kernel image is available\nmore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", fail)
    hardware = devices.detect_hardware("auto")
    assert hardware.device == "cpu"
    assert hardware.notes[0].endswith("no kernel image is available.")


def test_flash_attention_is_used_when_it_imports(install_flash_attn):
    install_flash_attn("")
    assert devices.choose_attention(AMPERE, "bfloat16") == Choice(FLASH)


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_broken_flash_attention_gives_sdpa_and_the_reason(install_flash_attn, error):
    install_flash_attn(f"raise {error}('undefined symbol: _ZN3c10')")
    choice = devices.choose_attention(AMPERE, "bfloat16")
    assert choice.value == SDPA
    assert "undefined symbol" in choice.notes[0]
    assert "needs a CUDA GPU" in devices.choose_attention(CPU, "float32").notes[0]


def test_an_absent_flash_attention_needs_no_note(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert devices.choose_attention(AMPERE, "bfloat16") == Choice(SDPA)


@pytest.mark.parametrize(("quota", "changes"), [(3, [3]), (64, []), (None, [])])
def test_threads_stay_within_a_cpu_quota(monkeypatch, quota, changes):
    calls = []
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 48)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    devices.detect_hardware("cpu")
    assert calls == changes


def test_capacity_is_the_containers_room_plus_what_models_hold(monkeypatch):
    monkeypatch.setattr(
        devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=99 * GB)
    )
    monkeypatch.setattr(cgroups, "free_memory", lambda: 2 * GB)
    monkeypatch.setattr(devices, "_private_bytes_at_start", lambda: 1 * GB)
    monkeypatch.setattr(devices, "_private_bytes", lambda: 4 * GB)
    assert devices.measure_capacity(CPU) == {"cpu": 5 * GB}
