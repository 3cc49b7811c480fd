import json
import pickle
import sys
from pathlib import Path

import pytest

from tests.support.miniatures import miniature
from vlm_demo.diagnostics.bench.limits import Rates

STAND_IN = Path(__file__).parents[1] / "diagnostics/bench/peer_stand_in.py"


def in_this_process(title, work, report):
    """Three processes would each import torch. What passes between them must still pickle."""
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(work))(report)))


@pytest.fixture
def bench(command, tmp_path, monkeypatch):
    """Gives the report, and what the peers were asked."""
    monkeypatch.setattr("vlm_demo.diagnostics.bench.run.in_own_process", in_this_process)
    monkeypatch.setenv("VLM_DEMO_DATA_DIR", str(tmp_path))
    (tmp_path / "bin").mkdir()
    for name in ("python", "llama-server", "convert_hf_to_gguf.py"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\n{STAND_IN.read_text()}")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(*more):
        flags = ["--device", "cpu", "--detail", "low", "--max-tokens", "4", "--json", *more]
        peers = ["--openvino", tmp_path / "bin/python", "--llama-cpp", tmp_path]
        result = command("bench", "--model", miniature("idefics3"), *peers, *flags)
        assert result.status == 0, result.err
        asked = (tmp_path / "bin/asked").read_text().splitlines()
        return json.loads(result.out), list(map(json.loads, asked))

    return run


@pytest.mark.slow
def test_every_row_is_measured_on_a_miniature(bench):
    report, asked = bench("--runs", 2)
    counts = [[len(side) for side in row["samples"].values()] for row in report["rows"]]
    assert counts[:6] == [[2] * 4] * 4 + [[2] * 3] + [[2] * 4]  # llama.cpp reads nothing at upload
    assert report["rows"][6]["medians"]["ours"] > 1e8
    rates = report["hardware"]["rates"]["operations_per_s"]
    assert rates[report["dtype"]["plain"]] == max(rates["float32"], rates["bfloat16"])
    assert all(0 < row["share_of_limit"] < 1 for row in report["rows"][:4])
    assert [row["medians"]["openvino"] for row in report["rows"][:4]] == [1, 3, 3, 12]
    jobs = [job for job in asked if "options" in job]
    assert [job["users"] for job in jobs] == [1, 1, 4, 1, 4]
    assert (jobs[-1]["tokens"], jobs[-1]["options"]) == (4, {"size": {"longest_edge": 512}})
    chats = [(len(job["messages"]), job["n"]) for job in asked if "messages" in job]
    assert chats == [(1, 1)] + [(1, 1), (3, 1), (1, 4)] * 2
    assert report["versions"]["llama.cpp"] == "b0"
    assert any("without AVX" in note for note in report["notes"])


@pytest.mark.slow
def test_a_failed_conversion_costs_only_its_column_and_is_the_only_one_redone(bench, monkeypatch):
    rates = Rates(1e9, {"float32": 2e9, "bfloat16": 1e9})
    monkeypatch.setattr("vlm_demo.diagnostics.bench.run.measure_rates", lambda: rates)
    monkeypatch.setenv("CONVERTER_FAULT", "Model is not supported")
    report, _ = bench("--runs", 1)
    assert list(report["rows"][0]["medians"]) == ["plain", "openvino", "ours"]
    assert "llama.cpp Q8_0 was not measured: Model is not supported." in report["notes"]
    monkeypatch.delenv("CONVERTER_FAULT")
    report, asked = bench("--runs", 1)
    assert "llama_cpp" in report["rows"][0]["medians"]
    assert sum("export" in job for job in asked) == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--runs", 0], "--runs"),
        (["--max-tokens", 1], "--max-tokens"),
        (["--max-tokens", 10**6], "limit"),
        (["--model", "./no/model"], "./no/model"),
        (["--openvino", "./no/python"], "install_openvino.sh"),
        (["--openvino", sys.executable], "optimum"),
        (["--openvino", sys.executable, "--adapter", "me/lora"], "base model"),
        (["--llama-cpp", "./no/folder"], "install_llama_cpp.sh"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(command, flags, named):
    result = command("bench", *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err
