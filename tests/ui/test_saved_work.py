"""Saving and restoring through the tabs' own handlers, without a browser."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.files import text_picture, write_pdf
from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from tests.support.tabs import ADA, run_until
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import History
from vlm_demo.ui.sidebar import delete_entry
from vlm_demo.ui.tabs.chat import ChatTab
from vlm_demo.ui.tabs.compare import CompareTab
from vlm_demo.ui.tabs.reason import ReasonTab
from vlm_demo.ui.viewer import OpenPage

pytestmark = pytest.mark.slow
# Written by the first release that saved anything. Never change or regenerate it.
VERSION_1 = Path(__file__).parents[1] / "history" / "version-1"
REVISED = VERSION_1.with_name("version-1-revised")  # by the same release, with its JSON downloads
VERSION_2 = VERSION_1.with_name("version-2")  # with its JSON and Markdown downloads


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
    assert [(card.name, card.problem) for card in session.tray.sent] == [(f, "") for f in files]
    page = server.download("html")
    assert page.count('<img src="data:image/jpeg') == len(files)
    assert all(word in shown and word in page for word in words)
    assert json.loads(server.download("json"))["kind"] == session.kind
    list(server.ask("And now?"))
    assert "<picture>" in prompt_of(backends["first"].requests[-1])


@pytest.mark.parametrize("kind", [ChatTab, ReasonTab, CompareTab])
def test_revised_version_1_work_downloads_as_it_did(start, backends, tmp_path, kind):
    shutil.copytree(REVISED, tmp_path / "history")
    server = start(kind)
    server.open()
    then = json.loads((REVISED / "downloads.json").read_text())[kind.name]
    del then["title"]
    assert holds(json.loads(server.download("json")), then)
    page = [1] if kind is ReasonTab else [3]
    assert [(file["name"], file["pages"]) for file in server.stored()["files"]] == [
        ("report.pdf", page)
    ]
    list(server.ask("And now?"))
    assert [used.page for used in server.replies()[-1].pages] == page


def test_editing_a_version_1_comparison_brings_back_no_removed_file(start, backends, tmp_path):
    shutil.copytree(REVISED, tmp_path / "history")
    server = start(CompareTab)
    assert "chart.png" in server.open()[server.tab.log]  # removed after the first turn
    list(server.click("edit", "2", "Something else?"))
    assert {used.file for used in server.replies()[-1].pages} == {"report.pdf"}
    assert [card.name for card in server.session.tray.sent] == ["report.pdf"]


@pytest.mark.parametrize("old", [VERSION_2, VERSION_2.with_name("version-2-revised")])
@pytest.mark.parametrize("kind", [ChatTab, ReasonTab, CompareTab])
def test_version_2_work_downloads_and_is_stored_again_as_it_was(
    start, backends, tmp_path, kind, old
):
    shutil.copytree(old, tmp_path / "history")
    server = start(kind)
    server.open()
    then = json.loads((old / "downloads.json").read_text())[kind.name]
    assert holds(json.loads(server.download("json")), then["json"])
    assert server.download("md") == then["md"]
    stored = server.stored()
    list(server.click("summarise" if kind is ReasonTab else "retry"))
    assert holds(server.stored()["turns"][:-1], stored["turns"])
    assert len(server.stored()["turns"]) > 2


def test_boxes_in_unknown_coordinates_stay_text_and_the_page_says_why(start, backends, chart):
    backends["first"] = ScriptedBackend(lambda _: '[{"bbox_2d": [1, 2, 30, 40], "label": "sign"}]')
    server = start()
    shown = list(server.ask("Where?", chart))[-1][server.tab.log][-1]["content"]
    assert "Boxes are not drawn for Scripted" in shown and 'class="sheet"' not in shown


def test_a_withdrawn_model_is_named_and_never_run(start, backends, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "history")
    server = start(model=("third",))
    assert "first is no longer offered" in server.open()[server.tab.composer.notice]
    list(server.ask("And now?"))
    assert [reply.model for reply in server.replies()] == ["first", "first", "third"]
    assert list(backends) == ["third"]


def test_a_run_whose_model_is_withdrawn_is_continued_by_another(start, backends, tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "history")
    server = start(ReasonTab, model=("third",))
    assert "first is no longer offered" in server.open()[server.tab.composer.notice]
    list(server.click("continue", "0.0"))
    after = start(ReasonTab, model=("third",))
    after.open()
    assert [reply.model for reply in after.replies()] == ["first", "third", "third"]
    assert all(reply.answered for reply in after.replies())
    assert list(backends) == ["third"]


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("Qwen2.5-VL", '[{"bbox_2d": [256, 128, 768, 384], "label": "sign"}]'),
        ("Qwen2-VL", "<|box_start|>(250,250),(750,750)<|box_end|>"),
    ],
)
def test_a_restored_answer_has_its_boxes_in_place(start, backends, tmp_path, family, answer):
    backends["first"] = ScriptedBackend(lambda _: answer, family=family)
    text_picture("EXIT", (2048, 1024)).save(tmp_path / "sign.png")
    list(start().ask("Where is the sign?", tmp_path / "sign.png"))
    shutil.rmtree(tmp_path / "uploads")
    shutil.rmtree(tmp_path / "files")
    after = start()
    shown = after.open()[after.tab.log][-1]["content"]
    assert "left:25.00%;top:25.00%;width:50.00%;height:50.00%" in shown
    assert Path(re.search(r'class="sheet".*?file=([^"]+)', shown)[1]).is_file()


@pytest.mark.parametrize(
    ("action", "shutdown"), [("ask", False), ("retry", False), ("retry", True)]
)
def test_a_server_that_ends_mid_answer_loses_no_finished_turn(start, backends, action, shutdown):
    server = start()
    list(server.ask("One"))
    backends["first"] = ScriptedBackend(lambda _: "endless " * 500, delay_s=0.05)
    steps = server.ask("Two") if action == "ask" else server.click("retry")
    run_until(steps, "endless")
    if shutdown:  # a killed server gets no further than this
        steps.close()
    after = start()
    after.open()
    first, *rest = (turn.replies[0] for turn in after.session.conversation.turns)
    assert (first.text, first.answered) == ("An answer.", True)
    assert [(reply.done.finish_reason, bool(reply.text)) for reply in rest] == [
        ("cancelled", shutdown)
    ]
    assert (after.replies() == [first]) == (action == "retry" and not shutdown)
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
    assert [e.title for e in server.saving.history.entries("user:ada")] == [
        "Two",
        "One",
    ]


def test_a_chain_of_ones_own_is_used_up_by_asking_again(start, backends, tmp_path):
    server = start(ReasonTab)
    list(server.ask("One", write_pdf(tmp_path / "report.pdf", ["a", "b"])))
    (box,) = server.tab.used_up()
    server.values[box] = "1. Look: It is mine."
    updates = list(server.click("again", server.replies()[0].seen.id))
    assert server.session.conversation.leaf.run.origin == "Supplied chain"
    assert [update[box] for update in updates if box in update] == [""]


def test_an_example_that_has_given_way_is_not_offered_for_asking_again(start, backends, chart):
    server = start()
    (number,) = (n for n, each in enumerate(server.tab.examples) if each.file.suffix == ".pdf")
    list(server.click("example", str(number)))
    session = server.session
    sources = session.evidence.get(server.replies()[0].seen.id)
    page = OpenPage(session, sources, sources.documents[0], 1)
    assert "Ask again" in page.parts()["form"]
    list(server.ask("And this?", chart))
    assert "Ask again" not in page.parts()["form"]


def test_deleting_work_that_is_not_on_view_removes_all_its_pictures(
    start, backends, tmp_path, tmp_path_factory, monkeypatch
):
    def stored():
        return {path for path in tmp_path.glob("*/**/*") if path.is_file()}

    server, pictures = start(ReasonTab), tmp_path_factory.mktemp("pictures")
    history, stages = server.saving.history, [stored()]
    for word in ("One", "Two"):
        text_picture(word).save(pictures / f"{word}.png")
        list(server.ask(word, pictures / f"{word}.png"))
        stages.append(stored())
    of_first = stages[1] - stages[0]
    assert len(of_first) > 2  # the two copies, and previews
    delete = History.delete  # on a full disk, a row can change only once the files have gone
    monkeypatch.setattr(History, "delete", lambda *a: full() if of_first & stored() else delete(*a))
    first = history.entries("user:ada")[-1]
    delete_entry(server.tab.runtime, server.saving.shelf(ADA), "user:ada", first.id)
    assert stored() == stages[2] - of_first
    assert [entry.title for entry in history.entries("user:ada")] == ["Two"]


def full(*_):
    raise HistoryError("The server's disk is full.")


@pytest.mark.parametrize("closes", [False, True])
def test_a_turn_that_found_no_room_is_saved_at_a_reload_or_when_its_tab_closes(
    start, backends, monkeypatch, closes
):
    server = start()
    with monkeypatch.context() as patch:
        patch.setattr(History, "save", full)
        list(server.ask("One"))
    if closes:
        server.tab.sessions.leave(ADA)
    else:
        server.tab.resume(ADA, "", "")
    after = start()
    after.open()
    assert after.texts() == [("An answer.", "stop")]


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
        [(at, t.data, len(t.alternatives)) for at, t in each.replies()[0].tokens]
        for each in (server, after)
    )
    assert before and before == restored
