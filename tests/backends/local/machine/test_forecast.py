import sys

import pytest

from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.forecast import plain_cpu

pytestmark = pytest.mark.skipif(not plain_cpu("cpu"), reason=f"none on this {sys.platform} machine")


def test_it_is_what_torch_then_finds():
    assert plain_cpu("cpu") == devices.detect_hardware("cpu")


@pytest.mark.parametrize("node", ["nvidia0", "kfd", "dxg"])
def test_any_sign_of_a_gpu_is_left_to_torch(tmp_path, node):
    for folder in ("dev", "proc"):
        (tmp_path / folder).mkdir()
    (tmp_path / "proc/cpuinfo").write_text("flags : avx2 fma")
    assert plain_cpu("auto", tmp_path).native_bfloat16 is False
    assert plain_cpu("cuda", tmp_path) is None
    (tmp_path / "dev" / node).touch()
    assert plain_cpu("auto", tmp_path) is None
    assert plain_cpu("cpu", tmp_path).device == "cpu"
