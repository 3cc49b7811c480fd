"""The arithmetic and the wording, on samples made up here."""

from dataclasses import replace
from pathlib import Path

import pytest

from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.cli.bench import as_markdown
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench.limits import Counts, Rates
from vlm_demo.diagnostics.bench.results import Results, summarise
from vlm_demo.diagnostics.bench.sides import PlainSide, Side, Timed
from vlm_demo.diagnostics.bench.workload import Workload

WORK = Workload(Settings(), "smolvlm-500m", "high", 64, 3, Path())
PLAIN = PlainSide(Path(), {}, counts=Counts(4e12, 400e6, 100e3), dtype="bfloat16")
for first_s in (12, 99, 11):
    PLAIN.add_keeping_nothing(Timed(968, first_s, first_s + 6.3, 63), memory=first_s * 1e9)
PLAIN.add(batch=25)
OURS = Side(dtype="bfloat16")
OURS.add(first=4, rate=20, together=50, batch=50, upload=1, follow_up=0.6, memory=3e9)
OURS.add(prompt=968, differing=2)
RATES = Rates(20e9, {"float32": 1e11, "int8": 2e12})
RESULTS = Results(WORK, Hardware("cpu", True), 2, RATES, PLAIN, OURS)


def summary(**changes):
    return summarise(replace(RESULTS, **changes))


def column(name, **changes):
    return [row[name] for row in summary(**changes)["rows"]]


def openvino(prompt_tokens):
    peer = Side()
    peer.add_keeping_nothing(Timed(prompt_tokens, 5, 9.2, 63), memory=None)
    return {"openvino": peer}


def test_ratios_are_of_medians_and_above_one_when_ours_is_better():
    ratios = [row["plain"] for row in column("ratios")]
    assert ratios == pytest.approx([3, 2, 5, 2, 12, 20, 4])


def test_each_peer_has_its_own_targets():
    first, one_user, four_users, batch, *_ = column("met", peers=openvino(968))
    assert (first, batch) == ({"plain": True, "openvino": False}, {})
    assert one_user == four_users == {"plain": False, "openvino": True}


def test_the_limit_reads_the_weights_once_a_step_and_each_users_cache():
    assert column("limit")[:3] == pytest.approx([2, 40, 100])
    assert column("share_of_limit")[:3] == pytest.approx([0.5, 0.5, 0.5])


def test_a_gpu_has_no_targets_and_no_limit():
    on_gpu = summary(hardware=Hardware("mps", True), rates=None)
    assert not any(row["targets"] or row["limit"] for row in on_gpu["rows"])
    assert "are for CPUs" in as_markdown(on_gpu)


def test_a_peer_with_another_prompt_has_figures_but_no_ratios():
    unlike = summary(peers=openvino(500))
    assert unlike["rows"][0]["medians"]["openvino"] == 5
    assert not any("openvino" in row["ratios"] for row in unlike["rows"])
    assert "OpenVINO int8 has a prompt of another length" in as_markdown(unlike)


def test_a_run_unlike_the_standard_one_says_so(monkeypatch):
    for name in ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS"):
        monkeypatch.delenv(name, raising=False)
    assert summary()["notes"] == []
    assert "default model" in summary(work=replace(WORK, runs=1))["notes"][0]
    assert "used 0.4 cores" in summary(cores_used_by_others=0.4)["notes"][0]
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert " limited by ONEDNN_MAX_CPU_ISA=AVX2, 2 threads" in as_markdown(summary())


def test_the_table_is_markdown():
    text = as_markdown(summary(peers=openvino(968)))
    lines = [line for line in text.splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert len(cells) == 9
    figures, ratios = ["12.00 s", "5.00 s", "4.00 s"], ["3.00× (2.5×)", "1.25× (1.5×, missed)"]
    assert cells[2] == ["First token, new page", *figures, *ratios, "2.00 s", "50%"]
    assert cells[8][1:4] == ["12.00 GB", "–", "3.00 GB"]
    assert "2 of 8 short greedy answers differ" in text
