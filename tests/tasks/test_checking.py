"""What a model is given of a document, and the verdict on what it then says."""

from dataclasses import replace

import pytest

from tests.support.files import write_video
from tests.support.reports import write_report
from tests.support.scans import write_mixed_pdf
from tests.support.scripted import ScriptedBackend
from tests.support.search import matcher_with_vectors
from vlm_demo.core.events import Token
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.verdict import Verdict
from vlm_demo.documents import ocr
from vlm_demo.documents.documents import Documents
from vlm_demo.prompt.files import pick_pages
from vlm_demo.prompt.planning import Framing, Planner
from vlm_demo.tasks.chat import NOT_SAID, ChatTask
from vlm_demo.tasks.reply import Reply, as_json
from vlm_demo.tasks.streams import Action

OPTIONS = ChatOptions()
ASSETS = "What were total current assets in 2023?"
CELL = "Total current assets — January 28, 2023: 8,802"


@pytest.fixture(scope="module")
def report(user_files, tmp_path_factory):
    return user_files.attach(write_report(tmp_path_factory.mktemp("a") / "a.pdf"), "a.pdf")


@pytest.fixture
def model():
    return ScriptedBackend(lambda request: "8,802")


@pytest.fixture
def chat(user_files, model):
    planner = Planner(user_files, 2, Documents(), passages_for=lambda s: 3 * (s.engine != "server"))
    return ChatTask(lambda name: model, planner, Limits(), checks_pictures=True)


def ask(chat, files, *questions, options=OPTIONS, framing=Framing()):
    messages = [Message("user", questions[0], tuple(files))]
    for question in questions[1:]:
        messages += [Message("assistant", "So it is."), Message("user", question)]
    reply = Reply("m")
    for event in chat.answer("m", messages, options, {}, Action(), framing):
        reply.apply(event)
    assert not reply.checking
    return reply


def verdict(chat, question, answer, pages, tokens=(), passwords=None, action=None):
    events = chat.verify(question, answer, pages, passwords or {}, action or Action(), tokens)
    return next((event for event in events if isinstance(event, Verdict)), None)


def test_a_small_model_gets_the_cell_and_its_answer_is_traced_to_it(chat, model, report):
    result = as_json(ask(chat, [report], ASSETS).answer())
    assert CELL in model.last_prompt
    assert "10,539" not in model.last_prompt
    assert "<picture>" not in model.last_prompt
    assert result["pages"] == [{"file": "a.pdf", "page": 5}]
    assert "from page 5 of the 6 in a.pdf" in result["notes"][0]
    assert (result["answer"], result["confidence"]) == ("8,802", "high")
    (evidence,) = result["evidence"]
    assert (evidence["page"], evidence["text"]) == (5, f"{CELL}; January 29, 2022: 10,539")


def test_a_follow_up_gets_its_own_column(chat, model, report):
    model.script = lambda request: "10,539"
    reply = ask(chat, [report], ASSETS, "And in 2022?")
    assert "January 29, 2022: 10,539" in model.last_prompt.rpartition("[user]")[2]
    assert reply.verdict.confidence == "high"


def test_whole_pages_go_where_passages_would_not_do(chat, model, report):
    for question, how in [
        (ASSETS, {"options": ChatOptions(pictures_only=True)}),
        (ASSETS, {"framing": Framing(peer=replace(model.spec, engine="server"))}),
        (ASSETS, {"framing": Framing(whole_pages=True)}),
        ("What colour is the logo on the balance sheet?", {}),
    ]:
        seen = ask(chat, [report], question, **how).seen
        assert (len(seen.pictures), seen.passages) == (2, ())
        assert CELL not in seen.prompt


def test_a_picked_page_goes_whole_and_then_the_cell(chat, model, report):
    ask(chat, [pick_pages(report, "5")], ASSETS)
    assert "<picture>" in model.last_prompt
    assert model.last_prompt.index("10,539") < model.last_prompt.index(CELL)


def test_a_document_with_nothing_on_the_question_is_left_out(chat, model, report, pdf):
    chat.planner.documents.matcher = matcher_with_vectors()
    reply = ask(chat, [report, pdf(["Weather"] * 3, "b.pdf")], ASSETS)
    assert CELL in model.last_prompt
    assert {page.file for page in reply.pages} == {"a.pdf"}
    assert "Left out b.pdf: nothing in it has to do with the question." in reply.notes


def test_a_figure_goes_as_a_crop(chat, model, pdf):
    chart = "Ladders sold\nNorth\n40\nSouth\n25\nEast\n12"
    reply = ask(
        chat, [pdf(["Other", "Other", chart, "Other"])], "How many ladders sold in the south?"
    )
    (picture,) = reply.seen.pictures
    assert (picture.page, picture.box is None) == (3, False)


def test_with_nothing_on_the_question_the_model_is_not_asked(chat, model, report):
    chat.planner.documents.matcher = matcher_with_vectors()
    reply = ask(chat, [report], "Who won the cup?")
    assert (reply.text, reply.pages, model.requests) == (NOT_SAID, (), [])
    assert (reply.verdict.confidence, reply.verdict.evidence) == ("low", ())
    shaped = ChatOptions(Sampling(regex=r"[\d,]+"))
    assert ask(chat, [report], "Who won the cup?", options=shaped).text == "8,802"


def test_the_model_is_asked_if_other_words_or_a_photo_may_hold_the_answer(
    chat, report, user_files, tmp_path, monkeypatch
):
    assert ask(chat, [report], "Who won the cup?").text == "8,802"
    chat.planner.documents.matcher = matcher_with_vectors()
    monkeypatch.setattr(ocr, "read_page", lambda picture: ocr.Scan([], (9, 9)))
    album = write_mixed_pdf(tmp_path / "album.pdf", ["Summer", None, "Winter"])
    assert ask(chat, [user_files.attach(album, "album.pdf")], "Who won the cup?").text == "8,802"


@pytest.mark.parametrize(
    ("question", "answer", "doubt"),
    [
        (ASSETS, "They were $8,802 million on January 28, 2023.", None),
        (ASSETS, "10,539", "another column (“January 29, 2022”) than the question asks for"),
        ("What were total current assets in 2019?", "8,802", "another column"),
        (ASSETS, "1,383", "does not name the value's row (“Goodwill”)"),
        ("What were total current liabilities in 2023?", "8,802", "does not name the value's row"),
        (ASSETS, "<think>Not 10,539, which is for 2022.</think>8,802", None),
        (ASSETS, "15,803", "matches the question better"),
        (ASSETS, "8,802 and 10,539", "columns that were not asked for"),
        ("What were total current assets?", "8,802", "does not say which column"),
        (ASSETS, "8,820", "does not stand in any one passage"),
        (ASSETS, "-8,802", "sign"),
        ("Who founded the company?", "Marthe Quill founded it.", None),
        ("Who founded the company?", "Ada Lovelace", "does not stand in any one passage"),
        ("Who audits the accounts?", "Marthe Quill", "little to do with the question"),
        ("Was the company founded in Lyon?", "Yes.", "no number or word"),
    ],
)
def test_standing_on_the_page_is_not_enough(chat, report, question, answer, doubt):
    found = verdict(chat, question, answer, [(report, 2), (report, 5)])
    assert found.confidence == ("low" if doubt else "high")
    assert (doubt or "stands in") in " ".join(found.reasons)
    assert found.evidence


@pytest.mark.parametrize(
    ("year", "answer", "confidence"),
    [(2022, "530 tons", "high"), (2022, "410 tons", "low"), (2023, "530 tons", "low")],
)
def test_a_value_in_prose_belongs_to_its_own_year(chat, pdf, year, answer, confidence):
    page = pdf(["The harvest was 410 tons in 2021, and rose to 530 tons in 2022.\n" + "\n" * 20])
    found = verdict(chat, f"How many tons was the harvest in {year}?", answer, [(page, 1)])
    assert found.confidence == confidence


def test_only_hesitation_over_the_value_is_a_doubt(chat, report):
    for logprobs, confidence in [((-3, -0.1), "high"), ((-0.1, -3), "low")]:
        tokens = [Token(0, *each) for each in zip((b"About", b" 8,802"), logprobs, strict=True)]
        found = verdict(chat, ASSETS, "About 8,802", [(report, 5)], tokens)
        assert found.confidence == confidence


def test_only_the_pages_used_count(chat, report):
    assert verdict(chat, ASSETS, "8,802", [(report, 2)]).not_found == ("8,802",)
    assert verdict(chat, ASSETS, "8,802", [(report, 2), (report, 5)]).not_found == ()


def test_the_reasons_never_quote_a_locked_file(chat, user_files, tmp_path):
    file = user_files.attach(write_report(tmp_path / "a.pdf", password="key"), "a.pdf", "key")
    found = verdict(chat, ASSETS, "1,384", [(file, 5)], passwords={file.digest: "key"})
    assert found.evidence[0].locked
    assert "another column than" in found.reasons[0]
    assert "“" not in "".join(found.reasons)


def test_stop_or_a_video_leaves_no_verdict(chat, report, user_files, tmp_path):
    action = Action()
    action.cancel()
    assert verdict(chat, ASSETS, "8,802", [(report, 5)], action=action) is None
    video = user_files.attach(write_video(tmp_path / "c.mp4", ["77"]), "c.mp4")
    assert verdict(chat, ASSETS, "77", [(report, 5), (video, 1)]) is None


def test_no_number_is_missed_where_a_page_cannot_be_read(chat, report, pdf, monkeypatch):
    def refuse(*_):
        raise ocr.OcrError("OCR cannot run.")

    monkeypatch.setattr(ocr, "read_page", refuse)
    found = verdict(chat, ASSETS, "77", [(report, 5), (pdf(["77"], as_pictures=True), 1)])
    assert (found.confidence, found.not_found) == ("low", ())


@pytest.mark.slow
def test_a_picture_goes_alone_and_gets_the_same_check(chat, model, report, user_files, tmp_path):
    page = user_files.open(report, {}).picture(5, 2_000_000)
    page.crop((0, 150, page.width, 520)).save(tmp_path / "table.png")
    model.script = lambda request: "10,539"
    reply = ask(chat, [user_files.attach(tmp_path / "table.png", "table.png")], ASSETS)
    assert model.last_prompt == f"[user]<picture>{ASSETS}"
    assert "another column" in reply.verdict.reasons[0]
    assert "Total current assets" in reply.verdict.evidence[0].text
