"""A prompt is planned within what the server reads, and planned again if that was too long."""

import json
import time
from contextlib import nullcontext

import pytest
from PIL import Image

from tests.support.fake_server import Whole, delta
from tests.support.files import write_pdf
from tests.support.hosting import answer, question
from tests.support.served_models import as_ollama, as_vllm
from vlm_demo.backends.contract import Picture, PromptTurn, Request
from vlm_demo.backends.remote.backend import Context
from vlm_demo.cli.main import main
from vlm_demo.core.errors import CutPromptError, TooLongError
from vlm_demo.tasks.reply import Reply

PAGES = Request(
    (PromptTurn("user", (*[Picture(Image.new("RGB", (900, 1160)))] * 7, "?")),), "medium"
)


@pytest.fixture
def report(tmp_path):
    write_pdf(tmp_path / "report.pdf", [f"Ferry {n} leaves the north pier" for n in range(6)])
    return tmp_path / "report.pdf"


@pytest.fixture
def run(server, capfd):
    def command(*arguments):
        status = main([*map(str, arguments), "--server", server.url])
        return status, *capfd.readouterr()

    return command


@pytest.fixture
def ask(run, report):
    def command():
        status, out, _ = run("ask", report, "--pages", "1-6", "-q", "When?", "--json")
        return status, json.loads(out)

    return command


@pytest.mark.parametrize(
    ("options", "context"),
    [({}, 8192), ({"owner": "somebody"}, 8192), ({"native": False}, 4096)],
)
def test_ollamas_context_is_asked_for_or_else_its_default(server, connect, options, context):
    as_ollama(server, 8192, **options)
    assert connect().backend("mine").spec.context_tokens == context


def test_a_modelfiles_context_serves_when_the_model_does_not_load(server, connect):
    as_ollama(server, 6000, parameters='stop   "END"\nnum_ctx   6000')
    del server.routes["/api/generate"]
    assert connect().backend("mine").spec.context_tokens == 6000


def test_the_operator_may_give_the_context_that_a_server_does_not(server, connect, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_CONTEXT_TOKENS", "20000")
    as_ollama(server, 20_000, native=False)
    assert connect().backend("mine").spec.context_tokens == 20_000


@pytest.mark.parametrize(("context", "pages"), [(4096, 3), (16_384, 6)])
def test_ollama_reads_every_page_that_is_reported(server, ask, context, pages):
    as_ollama(server, context)
    status, result = ask()
    assert (status, result["answer"], len(result["pages"])) == (0, str(pages), pages)
    assert any("Left out pages 4–6" in note for note in result["notes"]) == (pages < 6)
    assert len(server.bodies) == 1


def test_ollama_is_not_asked_to_write_past_its_context(server, connect):
    as_ollama(server, 4096)
    answer(connect().backend("mine"), question(tokens=8000))
    assert 4000 < server.bodies[0]["max_tokens"] < 4096


def test_a_cut_that_only_the_usage_shows_is_refused_and_remembered(server, connect):
    as_ollama(server, 3000, name="mine", owner="a-proxy", native=False)
    backend = connect().backend("mine")
    with pytest.raises(TooLongError, match="read only the last"):
        answer(backend, PAGES)
    assert backend.spec.context_tokens < backend.prepare(PAGES).prompt_tokens


@pytest.mark.parametrize(("context", "picked"), [(1400, 3), (3400, 5)])
def test_a_cut_that_only_the_usage_shows_is_asked_again(server, run, report, context, picked):
    as_ollama(server, context, name="mine", owner="a-proxy", native=False)
    status, out, _ = run("ask", report, "--pages", f"1-{picked}", "-q", "?", "--json")
    result = json.loads(out)
    assert (status, result["answer"]) == (0, str(len(result["pages"])))
    assert any("Left out" in note for note in result["notes"])


@pytest.mark.parametrize(("fingerprint", "requests"), [(None, 2), ("fp_4f2", 1)])
def test_a_count_one_page_short_is_checked_unless_the_engine_is_another(
    server, connect, fingerprint, requests
):
    usage = {"prompt_tokens": 8000, "completion_tokens": 1}
    last = {"choices": [], "usage": usage, "system_fingerprint": fingerprint}
    server.listing = Whole(200, {"data": [{"id": "mine"}]})
    server.replies = [lambda _: [delta("7", finish="stop"), last, "[DONE]"]]
    with nullcontext() if fingerprint else pytest.raises(TooLongError):
        answer(connect().backend("mine"), PAGES)
    assert len(server.bodies) == requests


def test_an_answer_that_was_shown_before_the_cut_is_not_kept(server, run, report, monkeypatch):
    def slowly(body):
        yield delta("Noon", finish="stop")
        time.sleep(0.5)
        yield {"choices": [], "usage": {"prompt_tokens": 2000, "completion_tokens": 1}}

    monkeypatch.setattr(Context, "is_untried", lambda *_: False)
    server.listing, server.replies = Whole(200, {"data": [{"id": "mine"}]}), [slowly]
    status, out, errors = run("ask", report, "--pages", "1-6", "-q", "When?", "--json")
    assert (status, out) == (2, "") and "read only the last" in errors


def test_ollama_is_known_by_its_version_and_keeps_a_short_trained_context(server, connect):
    as_ollama(server, 2048, owner="somebody")
    facts = {"general.architecture": "phi2", "phi2.context_length": 2048}
    server.routes = {
        "/api/version": lambda _: Whole(200, {"version": "0.9.0"}),
        "/api/show": lambda _: Whole(200, {"model_info": facts}),
    }
    assert connect().backend("mine").spec.context_tokens == 2048


def test_cheap_pictures_are_not_taken_for_a_cut(server, connect):
    as_vllm(server, 9000, lambda _: 256, max_model_len=None)
    backend = connect().backend("big")
    assert [answer(backend, PAGES) for _ in range(2)] == ["7", "7"]
    assert [body["max_tokens"] for body in server.bodies] == [512, 1, 512]


def test_pages_that_cost_more_than_was_thought_are_fitted_again(server, ask):
    as_vllm(server, 16_384, lambda _: 5000)
    status, result = ask()
    assert (status, result["answer"], len(result["pages"])) == (0, "3", 3)
    assert any("pages 4–6 of report.pdf: the server has no room" in n for n in result["notes"])


def test_a_context_that_a_refusal_states_is_remembered(server, connect):
    as_vllm(server, 4000, lambda _: 1300, max_model_len=None)
    backend = connect().backend("big")
    with pytest.raises(TooLongError):
        answer(backend, PAGES)
    assert backend.spec.context_tokens == 4000


def test_the_servers_refusal_stands_when_nothing_more_can_go(server, run, report):
    server.replies = [Whole(400, {"message": "The prompt is too long."})]
    status, _, errors = run("ask", report, "-q", "When?")
    assert status == 2 and "The prompt is too long" in errors


def test_reason_fits_each_stage_again(server, run, report):
    as_vllm(server, 16_384, lambda _: 5000)
    status, out, _ = run("reason", report, "--pages", "1-6", "-q", "When?", "--json")
    assert (status, json.loads(out)["direct"]) == (0, "3")


def test_a_batch_row_is_fitted_again(server, run, report, tmp_path):
    as_vllm(server, 16_384, lambda _: 5000)
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text(json.dumps({"question": "When?", "file": report.name}))
    assert run("batch", rows, "--out", out, "--pages", "1-6")[0] == 0
    row = json.loads(out.read_text())
    assert row["predict"] == "3"
    assert row["prompt"].count("<picture>") == 3


@pytest.mark.parametrize(("error", "kept"), [(CutPromptError, ""), (TooLongError, "A step")])
def test_a_reply_drops_its_text_only_for_a_cut_prompt(error, kept):
    reply = Reply("mine", streamed="A step")
    reply.apply(error("No room."))
    assert reply.text == kept and reply.error
