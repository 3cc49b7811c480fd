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

from tests.support import faults
from tests.support.miniatures import miniature
from tests.support.server import ROOT
from vlm_demo.backends.local import caches, jobs
from vlm_demo.backends.local.comparison import Mismatch
from vlm_demo.backends.local.engine import scheduler
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import Gpu
from vlm_demo.backends.stream import EventStream
from vlm_demo.cli.main import main
from vlm_demo.core.events import Status
from vlm_demo.diagnostics.check import run, trials
from vlm_demo.diagnostics.plain import PlainModel
from vlm_demo.diagnostics.stand_ins import FULL_SIZE

pytestmark = pytest.mark.slow

COMPARISONS = {"one picture", "several pages", "video", "cached follow-up", "batch of four"}
OTHERS = {"load", "timing", "choosing tokens", "Stop", "out of memory", "memory returned"}


@pytest.fixture(autouse=True)
def _short_answers(monkeypatch):
    monkeypatch.setattr(trials, "_TIMED_TOKENS", {"low": 2})
    monkeypatch.setattr(trials, "_LONG_TOKENS", 300)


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
        f"import gc, runpy, sys; sys.modules.update(dict.fromkeys({missing}));"
        " gc.set_threshold(50_000, 20, 20);"
        " from vlm_demo.diagnostics.check import run, trials;"
        " trials._TIMED_TOKENS['low'] = 2; gc.freeze();"
        " runpy.run_module('vlm_demo', run_name='__main__')"
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [sys.executable, "-c", script, "check", "--json", "--device", "cpu"]
    arguments += ["--engine", "fast"]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["device"], report["passed"]) == ("CPU", True)
    engines, models = ("fast",), [f"{name} (miniature)" for name in FULL_SIZE]
    wanted = {(m, f"{e}: {n}") for m in models for e in engines for n in COMPARISONS | OTHERS}
    assert wanted <= {(c["model"], c["name"]) for c in report["checks"]}
    sides = [(model, side) for model in models for side in ("plain transformers", *engines)]
    assert [(row["model"], row["engine"]) for row in report["speed"]] == sides
    figures = "first_token_s tokens_per_s eight_users_tokens_per_s peak_memory_bytes"
    assert all(row[figure] > 0 for row in report["speed"] for figure in figures.split())
    assert report["targets"] == {"one_user": 2.5, "eight_users": 12}
    plain, fast = report["speed"][:2]
    assert fast["ratios"] == {
        "one_user": fast["tokens_per_s"] / plain["tokens_per_s"],
        "eight_users": fast["eight_users_tokens_per_s"] / plain["eight_users_tokens_per_s"],
    }


def test_saved_weights_are_checked_strictly_in_float32(capfd):
    folder = str(miniature("smolvlm"))
    assert main(["check", "--model", folder, "--dtype", "float32", "--device", "cpu"]) == 0
    out = capfd.readouterr().out
    assert re.search(rf"ok +{re.escape(folder)}, fast: video: spread \S+, tolerance 0.001\n", out)
    assert "reference: cached follow-up" in out and "| Eight users |" in out
    assert re.search(r"× plain for eight users \(the target on CUDA is 12×: (met|missed)\)", out)
    assert out.endswith("All passed.\n")


@pytest.mark.parametrize("architecture", ["gemma3", "t5gemma2"])
def test_a_model_for_the_reference_alone_and_without_video_passes(check, architecture):
    report, failed = check("--model", miniature(architecture), "--dtype", "float32")
    names = [each["name"] for each in report["checks"]]
    assert not failed and "reference: cached follow-up" in names and "reference: video" not in names
    assert names[-1] == "fast: load" and "does not support" in report["checks"][-1]["detail"]


def test_an_engine_that_fails_its_probe_is_still_examined(check, monkeypatch):
    faults.late_positions(monkeypatch.setattr)
    _, failed = check("--engine", "fast", "--dtype", "bfloat16")
    assert set(failed) == {f"fast: {n}" for n in COMPARISONS | {"load", "Stop", "out of memory"}}
    assert "failed its probe" in failed["fast: load"]


def test_each_fault_fails_its_own_check_alone(check, monkeypatch):
    patch, kept = monkeypatch.setattr, []
    patch(PlainModel, "tokens", lambda *_, **__: 1 / 0)
    patch(caches.Caches, "keep", lambda *_: None)
    patch(EventStream, "cancel", lambda _: None)
    patch(jobs, "is_out_of_memory", lambda _: False)
    patch(scheduler.Scheduler, "close", lambda self: kept.append(self))
    faults.answers_see_each_other(patch)
    monkeypatch.setenv("VLM_DEMO_PROBE", "0")
    _, failed = check("--engine", "fast", "--dtype", "bfloat16")
    assert failed.pop("plain transformers: timing") == "ZeroDivisionError: division by zero"
    noticed_by = "cached follow-up", "Stop", "out of memory", "memory returned", "batch of four"
    assert set(failed) == {f"fast: {name}" for name in noticed_by}


def test_an_answer_that_never_comes_fails_its_check(monkeypatch):
    class Stuck:
        cancelled = False

        def __iter__(self):
            return itertools.repeat(Status("Reading the question"))

        def cancel(self):
            self.cancelled = True

    monkeypatch.setattr(trials, "_PATIENCE_S", 0)
    with pytest.raises(Mismatch, match="no progress"):
        next(trials.tokens_of(stream := Stuck()))
    assert stream.cancelled


def test_a_gpu_also_times_cudnn_attention_and_wants_flash_attn_in_use(check, monkeypatch):
    """The CPU does the work, while the check's own choices see a GPU with flash-attn."""
    allowed, start = [], run.Examination.__init__
    attend = torch.nn.functional.scaled_dot_product_attention

    def on_a_gpu(self, subject, settings, hardware, wants_flash, *more):
        card = Gpu(0, "H100", 80 * 10**9, (9, 0))
        start(self, subject, settings, replace(hardware, gpus=(card,)), True, *more)

    def watched(*arguments, **options):
        if allowed[-1:] != [torch.backends.cuda.cudnn_sdp_enabled()]:
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    reserved = iter([1e9, 17e9, 17e9])
    monkeypatch.setattr(run.Examination, "__init__", on_a_gpu)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 18 * 10**9)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(reserved))
    faults.pictures_known_by_size(monkeypatch.setattr)
    report, failed = check("--engine", "fast")
    assert failed.pop("fast: batch of four").startswith("spread")
    assert allowed[:2] == [True, False]
    sides = ["plain transformers", "plain, cuDNN attention off", "fast"]
    assert [(s["engine"], s["peak_memory_bytes"]) for s in report["speed"]] == [
        (side, 18 * 10**9) for side in sides
    ]
    assert failed["fast: flash-attn"] == "installed but not in use"
    assert failed["fast: memory returned"] == "16.0 GB of 16.0 GB still held"


@pytest.mark.parametrize(
    ("visible", "device", "fails"), [("0", "auto", True), ("", "auto", False), ("0", "cpu", False)]
)
def test_the_cpu_does_not_pass_for_a_broken_gpu(check, monkeypatch, visible, device, fails):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(devices, "_find_gpus", lambda _: ((), "the driver is too old"))
    monkeypatch.setattr(run.Examination, "run", lambda _: None)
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
