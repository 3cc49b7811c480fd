"""`vlm-demo check` passes a sound product, and names each fault that is planted in it."""

import itertools
import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.miniatures import miniature
from tests.support.server import ROOT
from vlm_demo.backends.families.tuned.qwen import Qwen2Vl
from vlm_demo.backends.local import jobs, reference
from vlm_demo.backends.local.engine import caches, decoder, scheduler, support
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import Gpu
from vlm_demo.backends.stream import EventStream
from vlm_demo.cli.main import main
from vlm_demo.core.events import Status
from vlm_demo.diagnostics.check import examination, run, trials, yardstick
from vlm_demo.diagnostics.check.results import Fault
from vlm_demo.diagnostics.stand_ins import FULL_SIZE

pytestmark = pytest.mark.slow

COMPARISONS = {"one picture", "several pages", "video", "cached follow-up", "batch of four"}
OTHERS = {"load", "timing", "choosing tokens", "Stop", "out of memory", "memory returned"}


@pytest.fixture
def check(capfd, monkeypatch):
    """On the first stand-in alone, unless models are given."""
    monkeypatch.setattr(run, "FULL_SIZE", {"qwen2-vl-7b": FULL_SIZE["qwen2-vl-7b"]})

    def command(*arguments):
        status = main(["check", "--json", "--device", "cpu", *map(str, arguments)])
        report = json.loads(capfd.readouterr().out)
        failed = {c["name"]: c["detail"] for c in report["checks"] if not c["passed"]}
        assert (status, report["passed"]) == ((1, False) if failed else (0, True))
        return report, failed

    return command


def modules_missing_on_a_gpu_host():
    """All that is installed here, less torch, torchvision and the wheels of `make gpu-kit`."""
    lists = dict(re.findall(r"(KIT_PACKAGES\w*) := (.*)", (ROOT / "Makefile").read_text()))
    present, waiting = set(lists["KIT_PACKAGES_ALONE"].split()), lists["KIT_PACKAGES"].split()
    waiting += ["torch", "torchvision"]
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in present:
            present.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return [
        module
        for module, sources in metadata.packages_distributions().items()
        if module != "vlm_demo" and not present & set(map(canonicalize_name, sources))
    ]


def test_it_passes_offline_with_nothing_but_torch_and_the_kit(monkeypatch):
    missing = modules_missing_on_a_gpu_host()
    assert {"gradio", "pymupdf", "av", "rapidocr", "pillow_heif"} <= set(missing)
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({missing}));"
        " runpy.run_module('vlm_demo', run_name='__main__')"
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [sys.executable, "-c", script, "check", "--json", "--device", "cpu"]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["device"], report["passed"]) == ("CPU", True)
    engines, models = ("reference", "fast"), [f"{name} (miniature)" for name in FULL_SIZE]
    wanted = {(m, f"{e}: {n}") for m in models for e in engines for n in COMPARISONS | OTHERS}
    assert wanted <= {(c["model"], c["name"]) for c in report["checks"]}
    sides = [(model, side) for model in models for side in ("plain transformers", *engines)]
    assert [(row["model"], row["engine"]) for row in report["speed"]] == sides
    figures = "first_token_s tokens_per_s eight_users_tokens_per_s peak_memory_bytes"
    assert all(row[figure] > 0 for row in report["speed"] for figure in figures.split())


def test_saved_weights_are_checked_strictly_in_float32(capfd):
    folder = str(miniature("smolvlm"))
    assert main(["check", "--model", folder, "--dtype", "float32", "--device", "cpu"]) == 0
    out = capfd.readouterr().out
    assert re.search(rf"ok +{re.escape(folder)}, fast: video: gap \S+, tolerance 0.001\n", out)
    assert "| Eight users |" in out
    assert out.endswith("All passed.\n")


def late_positions(patch):
    chunk = scheduler.Sequence.chunk

    def late(self, count):
        right = chunk(self, count)
        return right if self.is_reading else replace(right, positions=right.positions + 1)

    patch(scheduler.Sequence, "chunk", late)


def positions_of_plain_text(patch):
    def flat(self, model, prompt):
        return torch.arange(len(prompt.token_ids)).expand(3, 1, -1)

    patch(Qwen2Vl, "positions", flat)


def pictures_known_by_size(patch):
    patch(caches, "_digest", lambda image: repr(image.size).encode())


def answers_see_each_other(patch):
    start = decoder.SharedSpan.__init__

    def unmasked(self, shared):
        start(self, shared)
        self._mask.zero_()

    patch(decoder.SharedSpan, "__init__", unmasked)


def nothing_cached(patch):
    patch(caches.Caches, "keep", lambda *_: None)


def stop_ignored(patch):
    patch(EventStream, "cancel", lambda _: None)


def exhaustion_unrecognised(patch):
    patch(jobs, "is_out_of_memory", lambda _: False)


def weights_kept(patch):
    kept = []
    patch(scheduler.Scheduler, "close", lambda self: kept.append(self))


def falls_back(patch):
    patch(support, "model_obstacle", lambda _: "this")


@pytest.mark.parametrize(
    ("plant", "dtype", "noticed_by"),
    [
        (late_positions, "float32", COMPARISONS | {"Stop", "out of memory"}),
        (late_positions, "bfloat16", COMPARISONS | {"Stop", "out of memory"}),
        (positions_of_plain_text, "bfloat16", COMPARISONS | {"Stop", "out of memory"}),
        (answers_see_each_other, "bfloat16", {"batch of four"}),
        (nothing_cached, "bfloat16", {"cached follow-up"}),
        (stop_ignored, "bfloat16", {"Stop"}),
        (exhaustion_unrecognised, "bfloat16", {"out of memory"}),
        (weights_kept, "bfloat16", {"memory returned"}),
        (falls_back, "bfloat16", {"load"}),
    ],
)
def test_a_fault_in_the_fast_engine_fails_its_checks(check, monkeypatch, plant, dtype, noticed_by):
    plant(monkeypatch.setattr)
    _, failed = check("--engine", "fast", "--dtype", dtype)
    assert set(failed) == {f"fast: {name}" for name in noticed_by}


def test_a_cache_that_mixes_up_pictures_is_noticed(check, monkeypatch):
    pictures_known_by_size(monkeypatch.setattr)
    assert "fast: batch of four" in check("--engine", "fast", "--dtype", "bfloat16")[1]


def test_a_check_that_crashes_fails_alone(check, monkeypatch):
    read = reference._read

    def no_video(model, family, prompt, *more):
        assert all(view.kind != "video" for view in prompt.views), "no video"
        return read(model, family, prompt, *more)

    monkeypatch.setattr(reference, "_read", no_video)
    monkeypatch.setattr(yardstick.Plain, "tokens", lambda *_, **__: 1 / 0)
    report, failed = check()
    assert failed == {
        "plain transformers: timing": "ZeroDivisionError: division by zero",
        "reference: video": "qwen2-vl-7b (miniature) failed: no video; try again",
    }
    assert report["checks"][-1]["name"] == "fast: memory returned"


def test_an_answer_that_never_comes_fails_its_check(monkeypatch):
    class Stuck:
        cancelled = False

        def __iter__(self):
            return itertools.repeat(Status("Reading the question"))

        def cancel(self):
            self.cancelled = True

    monkeypatch.setattr(trials, "_PATIENCE_S", 0)
    with pytest.raises(Fault, match="no progress"):
        next(trials.tokens_of(stream := Stuck()))
    assert stream.cancelled


def test_a_device_that_multiplies_wrongly_earns_no_wider_tolerance(check, monkeypatch):
    linear = torch.nn.functional.linear

    def wrong(rows, *more):
        return linear(rows.roll(1, -1) if rows.dtype == torch.bfloat16 else rows, *more)

    monkeypatch.setattr(torch.nn.functional, "linear", wrong)
    _, failed = check("--dtype", "bfloat16")
    assert "more than rounding explains" in failed["plain transformers: scores"]


def test_a_gpu_also_times_cudnn_attention_and_wants_flash_attn_in_use(check, monkeypatch):
    """The CPU does the work, while the check's own choices see a GPU with flash-attn."""
    allowed, start = [], examination.Examination.__init__
    attend = torch.nn.functional.scaled_dot_product_attention

    def on_a_gpu(self, subject, settings, hardware, wants_flash, *more):
        card = Gpu(0, "H100", 80 * 10**9, (9, 0))
        start(self, subject, settings, replace(hardware, gpus=(card,)), True, *more)

    def watched(*arguments, **options):
        if allowed[-1:] != [torch.backends.cuda.cudnn_sdp_enabled()]:
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    reserved = iter([1e9, 17e9, 17e9])
    monkeypatch.setattr(examination.Examination, "__init__", on_a_gpu)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 18 * 10**9)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(reserved))
    report, failed = check("--engine", "fast")
    assert allowed[:2] == [True, False]
    sides = ["plain transformers", "plain, cuDNN attention off", "fast"]
    assert [(s["engine"], s["peak_memory_bytes"]) for s in report["speed"]] == [
        (side, 18 * 10**9) for side in sides
    ]
    assert failed == {
        "fast: flash-attn": "installed but not in use",
        "fast: memory returned": "16.0 GB of 16.0 GB still held",
    }


@pytest.mark.parametrize(
    ("visible", "device", "fails"), [("0", "auto", True), ("", "auto", False), ("0", "cpu", False)]
)
def test_the_cpu_does_not_pass_for_a_broken_gpu(check, monkeypatch, visible, device, fails):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(devices, "_find_gpus", lambda _: ((), "the driver is too old"))
    monkeypatch.setattr(examination.Examination, "run", lambda _: None)
    _, failed = check("--device", device)
    assert ["the driver is too old" in detail for detail in failed.values()] == [True] * fails


@pytest.mark.parametrize(
    "arguments",
    ["--model ./missing", "--device cuda:99", "--dtype int3", "--server http://127.0.0.1:1/v1"],
)
def test_bad_input_is_one_line_and_status_2(capfd, arguments):
    assert main(["check", *arguments.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)


@pytest.mark.gpu
def test_it_passes_at_full_size():
    assert main(["check"]) == 0
