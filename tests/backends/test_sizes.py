import pytest

from tests.support.miniatures import miniature
from vlm_demo.backends.local.machine import devices
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime


@pytest.fixture
def runtime_with(monkeypatch):
    def make(free_gb, **settings):
        monkeypatch.setattr(devices, "measure_capacity", lambda _: {"cpu": int(free_gb * 1e9)})
        return Runtime(load_settings(device="cpu", dtype="bfloat16", cache_mb=0, **settings))

    return make


def test_two_models_fit_together_when_their_sum_does(runtime_with):
    assert runtime_with(40).pool.fit_together("qwen2-vl-7b", "llava-1.5-7b")
    assert not runtime_with(24).pool.fit_together("qwen2-vl-7b", "llava-1.5-7b")
    assert runtime_with(24).pool.fit_together("qwen2-vl-7b", "Qwen/Qwen2-VL-7B-Instruct")


@pytest.mark.parametrize(
    ("free_gb", "default", "partner"),
    [
        (40, "qwen2-vl-7b", "llava-1.5-7b"),
        (24, "qwen2-vl-7b", "llava-onevision-0.5b"),
        (21, "qwen2-vl-7b", "qwen2-vl-7b"),
        (16, "smolvlm-500m", "smolvlm-256m"),
    ],
)
def test_the_default_pair_fits_together(runtime_with, free_gb, default, partner):
    runtime = runtime_with(free_gb)
    runtime.pool.default_model = lambda: default
    assert runtime.default_pair() == (default, partner)


def test_a_folders_size_comes_from_its_weights(runtime_with):
    assert 0 < runtime_with(16).pool.billion_parameters(str(miniature("llava"))) < 0.01
