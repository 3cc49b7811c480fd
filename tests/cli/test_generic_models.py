"""A model with no code of its own, through each front."""

import json

import pytest

from tests.support.api import api_server, image_part
from tests.support.files import text_picture, write_pdf, write_video
from tests.support.miniatures import miniature


def test_ask_fits_pages_into_the_context_and_refuses_a_video(command, tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_LIMIT_CONTEXT_TOKENS", "900")
    flags = ["-q", "What?", "--model", miniature("mistral3"), "--max-tokens", 4, "--detail", "low"]
    pdf = write_pdf(tmp_path / "r.pdf", "abcd")
    report = json.loads(command("ask", pdf, "--pages", "1-4", *flags, "--json").out)
    assert [page["page"] for page in report["pages"]] == [1, 2]
    assert 600 < report["usage"]["prompt_tokens"] < 900
    assert any("no room" in note for note in report["notes"])
    refused = command("ask", write_video(tmp_path / "v.mp4", "ab"), *flags)
    assert refused.status == 2
    assert "mistral3 models take no video" in refused.err


def test_the_api_streams_with_log_probabilities(tmp_path):
    with api_server(tmp_path, model=(str(miniature("gemma3")),), dtype="float32") as api:
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 2}
        [whole] = api.create(image_part(), "What?", **options).choices
        chunks = api.create(image_part(), "What?", stream=True, **options)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.message.content
    assert [len(token.top_logprobs) for token in whole.logprobs.content] == [2] * 4


@pytest.mark.parametrize("architecture", ["qwen3_5", "t5gemma2"])
def test_reason_runs_whether_or_not_the_model_can_continue(command, tmp_path, architecture):
    text_picture("7").save(path := tmp_path / "p.png")
    flags = ["--model", miniature(architecture), "--max-tokens", 4, "--detail", "low", "--json"]
    report = json.loads(command("reason", path, "-q", "What?", *flags).out)
    assert report["direct"] and report["summary"]
