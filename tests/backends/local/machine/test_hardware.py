import pytest

from vlm_demo.backends.local.machine.hardware import (
    GB,
    Gpu,
    Machine,
    choose_dtype,
    choose_hardware,
    flash_attention_obstacle,
)
from vlm_demo.core.errors import InputError

A10G = Gpu(0, "NVIDIA A10G", int(23.7 * GB), (8, 6))
SECOND_A10G = Gpu(1, "NVIDIA A10G", int(23.7 * GB), (8, 6))
T4 = Gpu(2, "Tesla T4", int(15.8 * GB), (7, 5))
OLD_DRIVER = Machine(cuda_problem="the driver is too old")


@pytest.mark.parametrize(
    ("machine", "wanted", "title"),
    [
        (Machine((A10G,), has_mps=True), "auto", "NVIDIA A10G (24 GB)"),
        (Machine((A10G, SECOND_A10G)), "cuda", "2 × NVIDIA A10G (24 GB)"),
        (Machine((A10G, T4)), "auto", "NVIDIA A10G (24 GB) + Tesla T4 (16 GB)"),
        (Machine((A10G, T4)), "cuda:2", "Tesla T4 (16 GB)"),
        (Machine(has_mps=True), "auto", "Apple GPU (MPS)"),
        (Machine((A10G,), has_mps=True), "cpu", "CPU"),
        (Machine(), "auto", "CPU"),
    ],
)
def test_cuda_comes_first_then_mps_then_the_cpu(machine, wanted, title):
    hardware = choose_hardware(machine, wanted)
    assert (hardware.title, hardware.is_gpu, hardware.notes) == (title, title != "CPU", ())


@pytest.mark.parametrize(
    ("machine", "wanted", "message"),
    [
        (Machine(has_mps=True), "cuda", "no GPU was found"),
        (OLD_DRIVER, "cuda", "driver is too old"),
        (Machine((A10G,)), "cuda:3", "Use --device cuda:0"),
        (Machine((A10G,)), "mps", "Apple silicon"),
    ],
)
def test_a_device_that_was_asked_for_is_never_swapped(machine, wanted, message):
    with pytest.raises(InputError, match=message):
        choose_hardware(machine, wanted)


def test_falling_back_to_the_cpu_names_the_cause_unless_the_cpu_was_asked_for():
    assert "driver is too old" in choose_hardware(OLD_DRIVER, "auto").notes[0]
    assert choose_hardware(OLD_DRIVER, "cpu").notes == ()


@pytest.mark.parametrize(
    ("machine", "dtype"),
    [
        (Machine(), "float32"),
        (Machine(cpu_bfloat16=True), "bfloat16"),
        (Machine((A10G,)), "bfloat16"),
        (Machine((T4,), cpu_bfloat16=True), "float16"),
        (Machine((A10G, T4)), "float16"),
        (Machine(has_mps=True, mps_bfloat16=True), "bfloat16"),
        (Machine(has_mps=True), "float16"),
    ],
)
def test_the_dtype_suits_the_device_unless_one_is_asked_for(machine, dtype):
    hardware = choose_hardware(machine, "auto")
    assert choose_dtype(hardware, "auto").value == dtype
    assert choose_dtype(hardware, "float32").value == "float32"


def test_a_slow_dtype_is_honoured_with_a_note():
    choice = choose_dtype(choose_hardware(Machine(), "auto"), "bfloat16")
    assert choice.value == "bfloat16"
    assert "float32 suits it better" in choice.notes[0]


@pytest.mark.parametrize(
    ("gpus", "dtype", "obstacle"),
    [
        ((A10G,), "bfloat16", ""),
        ((A10G,), "float32", "it does not take float32"),
        ((A10G, T4), "float16", "it needs an Ampere or later GPU"),
        ((), "bfloat16", "it needs a CUDA GPU"),
    ],
)
def test_flash_attention_needs_a_recent_gpu_and_half_precision(gpus, dtype, obstacle):
    assert flash_attention_obstacle(choose_hardware(Machine(gpus), "auto"), dtype) == obstacle
