import json
import pickle
import sys

import pytest

from tests.support.miniatures import miniature

# Stands in for the Python of an OpenVINO environment, and keeps the job that it was given.
PEER = """#!{python}
import json, sys
job = json.load(sys.stdin)
json.dump(job, open({job!r}, "w"))
results = [{{"seconds": 1.0, "prompt_tokens": [1, 2, 3]}} for _ in job.get("conversations", [])]
print(json.dumps({{"versions": {{"openvino": "0"}}, "results": results}}))
"""


def in_this_process(title, work, report):
    """Four processes would each import torch. What passes between them must still pickle."""
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(work))(report)))


@pytest.mark.slow
def test_every_row_is_measured_on_a_miniature(command, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_demo.diagnostics.bench.run.in_own_process", in_this_process)
    monkeypatch.setenv("VLM_DEMO_DATA_DIR", str(tmp_path))
    python, job = tmp_path / "python", tmp_path / "job.json"
    python.write_text(PEER.format(python=sys.executable, job=str(job)))
    python.chmod(0o755)
    flags = ["--device", "cpu", "--detail", "low", "--max-tokens", "4", "--runs", "2", "--json"]
    result = command("bench", "--model", miniature("idefics3"), "--openvino", python, *flags)
    assert result.status == 0, result.err
    report = json.loads(result.out)
    counts = [[len(side) for side in row["samples"].values()] for row in report["rows"]]
    assert counts == [[2, 2]] * 6
    trials = report["dtype"]["trials_s"]
    assert trials.keys() == {"bfloat16", "float32"}
    assert report["dtype"]["plain"] == min(trials, key=trials.get)
    assert all(report["memory"][f"{side}_bytes"] for side in ("plain", "ours", "int8"))
    first, second, third = report["openvino"]["prompt_tokens"]["ours"][0]
    assert report["prompt_tokens"] == first < second < third
    asked = json.loads(job.read_text())
    assert (asked["tokens"], asked["options"]) == (4, {"size": {"longest_edge": 512}})
    assert [len(conversation["turns"]) for conversation in asked["conversations"]] == [5, 5]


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
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(command, flags, named):
    result = command("bench", *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err
