"""Every command and the library, with `--server`."""

import json

import pytest

import vlm_demo
from tests.support.fake_server import CUT, Whole, delta, fake_server, says
from tests.support.files import text_picture, write_pdf
from vlm_demo.tasks.transcribe.olmocr import UPRIGHT_HEADER

WORDS = "The ferry leaves the north pier at nine every morning"


@pytest.fixture
def server():
    with fake_server() as running:
        yield running


@pytest.fixture
def picture(tmp_path):
    text_picture("Nine").save(tmp_path / "sign.png")
    return tmp_path / "sign.png"


def test_ask_uses_the_servers_first_model_and_its_usage(command, server, picture):
    result = command("ask", picture, "-q", "When?", "--server", server.url, "--json")
    report = json.loads(result.out)
    assert (result.status, report["answer"], report["model"]) == (0, "An answer.", "big")
    assert report["usage"] == {"prompt_tokens": 11, "completion_tokens": 2}
    assert report["engine"] == "remote"
    parts = server.bodies[0]["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url", "text"]


def test_ask_keeps_the_text_of_a_broken_stream_and_fails(command, server):
    server.replies = [[delta("Half an"), CUT]]
    plain = command("ask", "-q", "When?", "--server", server.url)
    assert (plain.status, plain.out) == (1, "Half an\n") and "incomplete" in plain.err
    result = command("ask", "-q", "When?", "--server", server.url, "--json")
    report = json.loads(result.out)
    assert (result.status, report["answer"], report["finish_reason"]) == (1, "Half an", "error")


def test_reason_keeps_the_text_of_a_broken_stream(command, server, picture):
    server.replies = [[delta("Half an"), CUT]]
    result = command("reason", picture, "-q", "When?", "--server", server.url, "--json")
    assert (result.status, json.loads(result.out)["direct"]) == (1, "Half an")
    assert "incomplete" in result.err


def test_reason_asks_for_no_answer_prefix(command, server, picture):
    server.replies = [says("Step 1: Read\nThe sign says nine.\n\nAnswer: nine")]
    result = command("reason", picture, "-q", "When?", "--server", server.url, "--json")
    assert result.status == 0 and json.loads(result.out)["chains"][0]["steps"]
    assert {body["messages"][-1]["role"] for body in server.bodies} == {"user"}


@pytest.mark.parametrize(("reply", "calls"), [(UPRIGHT_HEADER + WORDS, 1), (WORDS, 3)])
def test_transcribe_works_with_or_without_the_header(command, server, tmp_path, reply, calls):
    server.listing = Whole(200, {"data": [{"id": "Qwen/Qwen2.5-VL-72B-Instruct"}]})
    server.replies = [says(reply)]
    pdf = write_pdf(tmp_path / "ferry.pdf", [WORDS])
    result = command("transcribe", pdf, "--out", tmp_path / "out", "--server", server.url)
    assert result.status == 0 and "1 page by model" in result.err
    assert (tmp_path / "out" / "ferry.md").read_text().strip() == WORDS
    assert len(server.bodies) == calls


def test_batch_runs_on_the_server(command, server, picture, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text(json.dumps({"image": picture.name, "question": "When?"}))
    assert command("batch", rows, "--out", out, "--server", server.url).status == 0
    assert json.loads(out.read_text())["predict"] == "An answer."


def test_the_library_keeps_the_conversation_and_a_broken_answer(server):
    server.replies = [says("First."), [delta("Half"), CUT]]
    with vlm_demo.Chat("small", server=server.url) as chat:
        assert chat.ask("One?").text == "First."
        with pytest.raises(vlm_demo.ModelError, match="incomplete"):
            chat.ask("Two?")
        assert chat.last_answer.text == "Half" and "incomplete" in chat.last_answer.notes[-1]
    assert [m["content"] for m in server.bodies[1]["messages"]] == ["One?", "First.", "Two?"]


def test_commands_that_need_a_local_model_refuse_a_server(command, server, picture, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER", server.url)
    for result in (command("bench"), command("parity", picture, "-q", "When?")):
        assert result.status == 2 and "local" in result.err
