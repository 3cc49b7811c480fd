"""The arithmetic and the wording, on samples made up here."""

from dataclasses import replace
from pathlib import Path

import pytest

from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.cli.bench import as_markdown
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench.run import Results, summarise
from vlm_demo.diagnostics.bench.sides import BenchSide, PlainSide
from vlm_demo.diagnostics.bench.workload import Script, Workload

WORK = Workload(Settings(cache_mb=0), "smolvlm-500m", "high", 64, 3, Path())
SCRIPT = Script(Path(), (1, 2), "Hi", (1200, 1300))
PLAIN = PlainSide([SCRIPT], 2, Path(), None, dtype="bfloat16", peak_bytes=4000)
PLAIN.samples.update(first=[12, 99, 11], follow_up=[15], rate=[10])
OURS, INT8 = BenchSide(dtype="bfloat16", peak_bytes=5000), BenchSide(peak_bytes=4500)
OURS.add(first=10, after_upload=1, follow_up=0.6, rate=20, together=50)
OURS.add(conversation=30, prompts=[1, 2, 3])
INT8.add(rate=30)
RESULTS = Results(WORK, Hardware("cpu", True), {}, PLAIN, OURS, INT8)


def summary(**changes):
    return summarise(replace(RESULTS, **changes))


def column(name, **changes):
    return [row[name] for row in summary(**changes)["rows"]]


def test_ratios_are_of_medians_and_above_one_when_ours_is_better():
    assert column("ratio") == pytest.approx([1.2, 12, 25, 2, 3, 5])


def test_each_kind_of_cpu_has_its_own_targets_and_a_gpu_has_none():
    assert column("target") == [1.5, 10, 30, 2.2, 3, 6]
    assert column("met") == [False, True, False, False, True, False]
    avx2 = Hardware("cpu", False)
    assert column("target", hardware=avx2) == [1, 10, 30, 1.8, 3, 2.5]
    assert column("met", hardware=avx2) == [True, True, False, True, True, True]
    assert set(column("met", hardware=Hardware("mps", True))) == {None}


def test_memory_is_bounded_by_a_quarter_more_than_plain_plus_the_cache():
    assert summary()["memory"]["met"]
    assert not summary(ours=replace(OURS, peak_bytes=5001))["memory"]["met"]
    assert not summary(int8=replace(INT8, peak_bytes=5001))["memory"]["met"]
    cached = replace(WORK, settings=Settings(cache_mb=2))
    assert summary(work=cached)["memory"]["bound_bytes"] == 2_005_000


def test_a_side_that_failed_has_no_figure_and_says_why():
    failed = summary(int8=BenchSide(), failures=["int8 was not measured: no room."])
    assert (failed["rows"][4]["ours"], failed["rows"][4]["met"]) == (None, None)
    assert as_markdown(failed).endswith("int8 was not measured: no room.")


def test_openvino_gets_a_verdict_only_on_equal_prompts():
    def beside(seconds, prompts=(1, 2, 3)):
        result = {"seconds": seconds, "prompt_tokens": list(prompts)}
        return summary(peer={"versions": {"openvino": "1"}, "results": [result]})

    assert "OpenVINO int8 45.0 s, ours 30.0 s (1.50×)" in as_markdown(beside(45))
    assert [beside(seconds)["openvino"]["met"] for seconds in (45, 29)] == [True, False]
    unlike = beside(45, [1, 2, 4])
    assert unlike["openvino"]["met"] is None and "no verdict" in unlike["notes"][0]


def test_a_run_unlike_the_standard_one_says_so():
    assert summary()["notes"] == []
    assert "default model" in summary(work=replace(WORK, runs=1))["notes"][0]
    assert "used 0.4 cores" in summary(cores_used_by_others=0.4)["notes"][0]


def test_the_table_is_markdown():
    lines = [line for line in as_markdown(summary()).splitlines() if line.startswith("|")]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    assert len(cells) == 8
    assert cells[2] == ["First token, new picture", "12.00 s", "10.00 s", "1.20×", "1.5×", "NO"]
