"""Saving and restoring through the tabs' own handlers, without a browser."""

import json
import shutil
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest

from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.ui.chat.tab import ChatTab
from vlm_demo.ui.compare.tab import CompareTab
from vlm_demo.ui.reason.tab import ReasonTab
from vlm_demo.ui.saved.export import export
from vlm_demo.ui.saved.saving import Saving

pytestmark = pytest.mark.slow
# Written by the first release that saved anything. Never change or regenerate it.
VERSION_1 = Path(__file__).parents[1] / "history" / "version-1"
ADA = SimpleNamespace(username="ada", session_hash="page", cookies={})


class Started:
    """One tab of a freshly started server."""

    def __init__(self, runtime, kind):
        self.saving = Saving(runtime)
        with gr.Blocks() as page:
            self.tab = kind(page, runtime, self.saving)
        self.values = defaultdict(str, {each: each.value for each in self.tab.everything})

    @property
    def session(self):
        return self.tab.sessions.get(ADA)

    def open(self):
        entries = self.saving.keeper.history.entries("user:ada")
        return self.tab.open(ADA, next(e.id for e in entries if e.kind == self.tab.name))

    def ask(self, text):
        self.values[self.tab.composer.sent] = {"text": text, "files": []}
        return self.tab._send(self.values, ADA)

    def retry(self):
        return self.tab._click(self.values, ADA, SimpleNamespace(action="retry", id="0"))

    def texts(self):
        return [(reply.text, reply.done.finish_reason) for reply in self.session.replies()]


@pytest.fixture
def backends(monkeypatch):
    backends = defaultdict(ScriptedBackend)
    monkeypatch.setattr("vlm_demo.backends.pool.ModelPool.backend", lambda _, n: backends[n])
    return backends


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(kind=ChatTab, model=("first", "second")):
            runtime = Runtime(load_settings(data_dir=tmp_path, model=model), keep_copies=True)
            return Started(stack.enter_context(runtime), kind)

        yield start


def holds(written, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(holds(written[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(holds, written, stored))
    return written == stored


@pytest.mark.parametrize(
    ("kind", "files", "words"),
    [
        (ChatTab, ["chart.png", "report.pdf"], ["Ünïcode 数", "Explain.", "page 2 of 2"]),
        (ReasonTab, ["chart.png"], ["40 + 2 = 42", "The notes agree.", "Earlier"]),
        (CompareTab, ["chart.png"], ["It is 42.", "It is 47."]),
    ],
)
def test_the_version_1_history_opens_whole(start, backends, tmp_path, kind, files, words):
    shutil.copytree(VERSION_1, tmp_path / "history")
    server = start(kind)
    shown = str(server.open()[server.tab.log])
    session = server.session
    _, stored = server.saving.keeper.history.load("user:ada", session.entry.id)
    assert holds(session.write(), stored)
    assert [(card.name, card.problem) for card in session.tray.sent] == [(f, "") for f in files]
    _, page = export(session, "Title", "html")
    assert page.count('<img src="data:image/jpeg') == len(files)
    assert all(word in shown and word in page for word in words)
    assert json.loads(export(session, "Title", "json")[1])["kind"] == session.kind
    list(server.ask("And now?"))
    assert "<picture>" in prompt_of(backends["first"].requests[-1])


def test_a_withdrawn_model_is_named_and_never_run(start, backends, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "history")
    server = start(model=("third",))
    assert "first is no longer offered" in server.open()[server.tab.composer.notice]
    list(server.ask("And now?"))
    assert [reply.model for reply in server.session.replies()] == ["first", "first", "third"]
    assert list(backends) == ["third"]


def run_until(steps, word):
    return next(step for step in steps if word in str(list(step.values())))


@pytest.mark.parametrize("shutdown", [False, True])
@pytest.mark.parametrize("action", ["ask", "retry"])
def test_a_server_that_ends_mid_answer_loses_no_finished_turn(start, backends, action, shutdown):
    server = start()
    list(server.ask("One"))
    backends["first"] = ScriptedBackend(lambda _: "endless " * 500, delay_s=0.05)
    steps = server.ask("Two") if action == "ask" else server.retry()
    run_until(steps, "endless")
    if shutdown:  # a killed server gets no further than this
        steps.close()
    after = start()
    after.open()
    first, *rest = after.texts()
    assert first == ("An answer.", "stop")
    assert [ending for _, ending in rest] == ["cancelled"] * (action == "ask")
    steps.close()


def test_a_side_that_has_finished_is_saved_while_the_other_writes(start, backends):
    backends["second"] = ScriptedBackend(lambda _: "endless " * 500, delay_s=0.05)
    steps = start(CompareTab).ask("One")
    run_until(steps, "complete")
    after = start(CompareTab)
    after.open()
    assert after.texts()[0] == ("An answer.", "stop")
    steps.close()


def test_each_question_on_the_reason_tab_is_kept(start, backends):
    server = start(ReasonTab)
    list(server.ask("One"))
    list(server.ask("Two"))
    assert [e.title for e in server.saving.keeper.history.entries("user:ada")] == ["Two", "One"]


def test_the_page_works_and_says_why_when_the_history_is_refused(start, backends, tmp_path, caplog):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "history.sqlite3").write_text("spoilt")
    server = start()
    list(server.ask("One"))
    assert server.texts() == [("An answer.", "stop")]
    assert "damaged" in server.saving.for_visitor(ADA)[1] and "damaged" in caplog.text
    assert (tmp_path / "history" / "history.sqlite3").read_text() == "spoilt"


def test_a_real_models_answers_and_tokens_come_back(start, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_MAX_TOKENS", "8")
    model = (str(miniature("qwen2_vl")),)
    server = start(CompareTab, model)
    list(server.ask("One"))
    after = start(CompareTab, model)
    after.open()
    assert after.texts() == server.texts()
    before, restored = (
        [(at, t.data, len(t.alternatives)) for at, t in each.session.replies()[0].tokens]
        for each in (server, after)
    )
    assert before and before == restored
