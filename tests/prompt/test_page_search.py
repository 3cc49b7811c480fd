import threading
from dataclasses import replace

import pytest

from tests.support.scans import ScriptedOcr, write_mixed_pdf
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import ModelError, PasswordError
from vlm_demo.core.events import Status
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import OcrError, Scan
from vlm_demo.documents.search.loader import Loader
from vlm_demo.documents.search.matcher import Matcher, Reranker
from vlm_demo.prompt.planning import Framing, Plan, Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason.model_calls import ModelCalls
from vlm_demo.tasks.streams import Action

OPTIONS = ChatOptions(Sampling(max_tokens=50), detail="low")
FACTS = {
    3: "Founded in 2019",
    9: "Each step of reasoning is described",
    14: "Revenue in euros was 40 in 2018",
    18: "The auditor is Quill",
}


@pytest.fixture
def document(user_files, tmp_path):
    def make(facts=FACTS, count=20, name="report.pdf"):
        texts = [facts.get(page, "Filler") for page in range(1, count + 1)]
        return user_files.attach(write_mixed_pdf(tmp_path / name, texts), name)

    return make


@pytest.fixture
def chat(user_files):
    def make(documents=None, pages=2, on_cpu=False, **spec):
        backend = ScriptedBackend(**spec)
        planner = Planner(user_files, pages, documents or Documents(), lambda: on_cpu)
        return ChatTask(lambda name: backend, planner, Limits())

    return make


def plan(chat, files, *questions, options=OPTIONS, framing=Framing(), passwords=None):
    messages = [Message("user", questions[0], tuple(files))]
    for question in questions[1:]:
        messages += [Message("assistant", "So it is."), Message("user", question)]
    events = chat.answer("m", messages, options, passwords or {}, Action(), framing)
    return next(event for event in events if isinstance(event, Plan))


def pages(plan):
    return [view.page for view in plan.views]


def test_a_late_page_is_found_and_the_notes_say_how(chat, document):
    result = plan(chat(), [document()], "What was the revenue?")
    assert pages(result) == [14, 15]
    assert result.notes == (
        "Read pages 14, 15 of the 20 in report.pdf: the best matches for the question.",
    )


@pytest.mark.parametrize("count", [6, 20])
def test_the_worst_pages_go_first_when_the_context_is_short(chat, document, count):
    file = document({2: "revenue", 5: "total revenue"}, count)
    assert pages(plan(chat(pages=8, context_tokens=200), [file], "Total revenue?")) == [5]


def test_fewer_pages_are_read_on_a_cpu(chat, document):
    assert len(pages(plan(chat(pages=8, on_cpu=True), [document()], "Revenue?"))) == 4


@pytest.mark.parametrize("follow_up", ["and in 2019?", "Is that in euros?", "Put it in French"])
def test_a_follow_up_keeps_its_pages_and_the_start_of_the_prompt(chat, document, follow_up):
    file, task = document(), chat()
    first = plan(task, [file], "What was the revenue?")
    later = plan(task, [file], "What was the revenue?", "Why?", follow_up)
    assert later.prepared.prompt.startswith(first.prepared.prompt)
    assert "same pages" in later.notes[0]


@pytest.mark.parametrize("question", ["Who is the auditor?", "And the auditor?", "And page 18?"])
def test_a_new_topic_gets_new_pages_beside_its_question(chat, document, question):
    result = plan(chat(), [document()], "What was the revenue?", question, "Why?")
    assert 18 in pages(result)
    assert result.prepared.prompt.startswith("[user]What was the revenue?\n[assistant]")


def test_a_follow_up_that_needs_another_page_too_keeps_its_best_one(chat, document):
    assert pages(plan(chat(), [document()], "Revenue?", "Did the auditor check it?")) == [14, 18]


def test_a_summary_that_must_fit_one_prompt_gets_a_spread_and_says_so(chat, document):
    begun = Framing(answer_prefix="In short,")
    result = plan(chat(pages=4), [document()], "Revenue?", "Summarise this", framing=begun)
    assert pages(result) == [1, 6, 11, 16]
    assert "only on this spread" in result.notes[0]


def test_a_summary_of_a_topic_is_searched_for_and_says_what_it_rests_on(chat, document):
    result = plan(chat(), [document()], "Summarise the section on revenue")
    assert 14 in pages(result)
    assert any("summary rests only on the pages" in note for note in result.notes)


def test_several_documents_share_the_pages(chat, document):
    files = [document(), document({7: "Revenue"}, name="other.pdf")]
    views = plan(chat(), files, "Revenue?").views
    assert [(view.file, view.page) for view in views] == [("report.pdf", 14), ("other.pdf", 7)]


def test_pages_picked_later_replace_the_search(chat, document):
    file = document()
    picked = Message("user", "Revenue?", (replace(file, pages=(2,)),))
    messages = [Message("user", "Revenue?", (file,)), Message("assistant", "40"), picked]
    events = chat().answer("m", messages, OPTIONS, {}, Action())
    assert pages(next(event for event in events if isinstance(event, Plan))) == [2]


def test_both_page_numbers_are_shown_where_they_differ(chat, document):
    file = document({page: f"Text\n{page - 3}" for page in range(4, 21)})
    result = plan(chat(), [file], "What is on page 2?")
    assert [view.caption for view in result.views] == [
        "report.pdf, page 2",
        "report.pdf, page 5 (printed 2)",
    ]
    assert result.notes[0].startswith("Read pages 2, 5 (printed 2) of the 20")
    assert "has no page 99" in plan(chat(), [file], "And page 99?").notes[1]


def test_a_reasoning_stage_uses_the_pages_of_the_users_own_question(chat, document):
    task, question = chat(), Message("user", "Revenue?", (document(),))
    calls = ModelCalls(task, "m", question, OPTIONS, {}, Action())
    list(calls.reply("Describe each step of reasoning. {question}"))
    prompt = prompt_of(task.backend_for("m").requests[0])
    assert "page 14" in prompt
    assert "page 9" not in prompt


def test_reading_ahead_leaves_a_long_document_alone(chat, document, picture):
    result = plan(chat(), [document(), picture()], "?", framing=Framing(background=True))
    assert [view.file for view in result.views] == ["chart.png"]


def test_a_scanned_page_among_text_pages_is_found(chat, document, monkeypatch):
    ScriptedOcr(monkeypatch)
    result = plan(chat(), [document({12: None})], "What does the zeppelin cost?")
    assert pages(result)[0] == 12
    assert "The zeppelin costs 4821" in result.prepared.prompt


def test_without_ocr_chat_goes_on_and_says_what_was_not_searched(chat, document, monkeypatch):
    ScriptedOcr(monkeypatch, OcrError("OCR cannot run (no libGL)."))
    result = plan(chat(), [document(dict.fromkeys(range(1, 5)), 4)], "Total?")
    assert pages(result) == [1, 3]
    assert "no text to search" in result.notes[0]
    assert result.notes[1] == (
        "Did not fully search pages 1–4 of report.pdf. OCR cannot run (no libGL)."
    )


def test_ink_that_was_not_read_is_named_but_a_blank_scan_is_not(chat, document, monkeypatch):
    found = [Scan([], (9, 9), unread="most"), Scan([], (9, 9)), Scan([], (9, 9), is_blank=True)]
    monkeypatch.setattr("vlm_demo.documents.ocr.read_page", lambda picture: found.pop(0))
    file, asked = document({**FACTS, 1: None, 2: None, 4: None}), chat()
    unread = "OCR could not read most of the writing on page 1 of report.pdf."
    notes = plan(asked, [file], "Revenue?").notes
    assert notes[1].startswith(unread)
    assert notes[2] == "Search found marks but no text on page 2 of report.pdf."
    assert plan(asked, [replace(file, pages=(1,))], "Revenue?").notes[0].startswith(unread)


def test_nonsense_stays_out_of_the_prompt(chat, document, monkeypatch):
    ocr = ScriptedOcr(monkeypatch)
    file = document({1: "WKH TXDUWHUOB UHYHQXH RI WKH QRUWKHUQ UHJLRQ"}, 1)
    bare = plan(chat(), [file], "Cost?", options=replace(OPTIONS, pictures_only=True))
    assert (bare.prepared.prompt, ocr.calls) == ("[user]<picture>Cost?", 0)
    prompt = plan(chat(), [file], "Cost?").prepared.prompt
    assert prompt == "[user]<picture>\nText on this page:\nThe zeppelin costs 4821\n\nCost?"


def test_waiting_for_the_index_shows_progress_and_obeys_stop(chat, document, monkeypatch):
    ocr, documents, stop = ScriptedOcr(monkeypatch), Documents(), Action()
    ocr.may_read.clear()
    message = Message("user", "Total?", (document({1: None, 2: None}, 4),))
    for event in chat(documents).answer("m", [message], OPTIONS, {}, stop):
        assert isinstance(event, Status)
        if event.text == "Indexing scanned page 1 of 2 in report.pdf":
            stop.cancel()
    ocr.may_read.set()
    for thread in threading.enumerate():
        if thread.name == "vlm-demo-index":
            thread.join(30)
    assert ocr.calls == 1


def test_a_cancelled_index_is_searched_as_it_is_and_says_so(
    chat, document, user_files, monkeypatch
):
    ScriptedOcr(monkeypatch)
    file, documents = document({**FACTS, 1: None, 2: None}), Documents()
    documents.index(user_files.open(file, {}).media, file.digest).cancel()
    result = plan(chat(documents), [file], "Revenue?")
    assert pages(result) == [14, 15]
    assert "pages 1–2 of report.pdf. Indexing was cancelled" in result.notes[1]


def test_search_goes_on_without_the_reranker_and_says_so(chat, document):
    def fetch(report):
        raise ModelError("It could not be downloaded.")

    documents = Documents(matcher=Matcher(reranker=Loader("reranker", fetch, Reranker)))
    result = plan(chat(documents), [document()], "Revenue?")
    assert pages(result) == [14, 15]
    assert result.notes[1].endswith("without the reranker. It could not be downloaded.")


def test_an_index_made_with_a_password_serves_nobody_without_it(chat, pdf):
    task, locked = chat(), pdf(["a", "b", "Secret 9"], password="pw")
    assert 3 in pages(plan(task, [locked], "Secret?", passwords={locked.digest: "pw"}))
    with pytest.raises(PasswordError):
        plan(task, [locked], "Secret?")
