"""Granite-Docling's part in a transcript: scripted DocTags, and the real weights once."""

import re

import pymupdf
import pytest

from tests.support.pages import PROSE, with_formula, with_table
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import UnusableModelError
from vlm_demo.core.events import Status
from vlm_demo.core.settings import Settings
from vlm_demo.documents import ocr
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.result import PageResult, TranscribeOptions
from vlm_demo.tasks.transcribe.task import is_current

pytestmark = pytest.mark.slow
EVERYWHERE = "<loc_0><loc_0><loc_500><loc_500>"
FORMULA = r"y = \frac { a + 1 2 } { b }"
LATEX = r"$$y=\frac{a+12}{b}$$"
CELLS = (
    "<ched>Pier<ched>Berths<ched>Fee<nl><fcel>North<fcel>42<fcel>< 180<nl>"
    "<fcel>East<fcel>37<fcel>250<nl><fcel>South<fcel>55<fcel>215<nl>"
)
TABLE = (
    "| Pier | Berths | Fee |\n| --- | --- | --- |\n| North | 42 | < 180 |\n"
    "| East | 37 | 250 |\n| South | 55 | 215 |"
)


def page_with(*parts):
    document = pymupdf.open()
    page = document.new_page(width=500, height=500)  # so that a point is one of DocTags' units
    page.insert_textbox((72, 120, 450, 250), PROSE)
    for add in parts:
        add(page)
    return document


def at(tag, box, text):
    return f"<{tag}>{''.join(f'<loc_{edge}>' for edge in box)}{text}</{tag}>"


@pytest.fixture
def attach(user_files, tmp_path):
    def save(document):
        document.save(tmp_path / "a.pdf")
        return user_files.attach(tmp_path / "a.pdf", "a.pdf")

    return save


@pytest.fixture
def read(transcriber, attach):
    def run(document, reply, method="auto", model=None):
        backend = ScriptedBackend(lambda _: reply)
        options = TranscribeOptions(method, model)
        *_, page = transcriber(lambda _: backend).pages(attach(document), options, {}, Action())
        return page, backend.requests

    return run


def test_a_plain_page_opens_no_model(transcriber, attach):
    document = page_with(with_table)
    *_, page = transcriber(None).pages(attach(document), TranscribeOptions(), {}, Action())
    assert (page.method, page.notes, page.error) == ("layout", (), None)
    assert TABLE in page.markdown


@pytest.mark.parametrize("written", [FORMULA, FORMULA.replace("{ b }", "{ h }")])
def test_only_the_formula_goes_to_the_model_and_a_misread_letter_is_put_right(read, written):
    page, [request] = read(page_with(with_formula), f"{EVERYWHERE}{written}</formula>")
    assert (page.markdown, page.method) == (f"{PROSE.strip()}\n\n{LATEX}", "layout+docling")
    patch = request.turns[0].parts[0].image
    assert prompt_of(request) == "[user]<picture><formula>"
    assert patch.width * patch.height < 200_000
    assert page.completion_tokens > 0


@pytest.mark.parametrize(
    "written",
    [
        FORMULA.replace("1 2", "1 7"),
        FORMULA.replace("1 2", "2 1"),
        FORMULA.replace("+", "-"),
        FORMULA + r" \text { for all boats }",
        "y = a + 1 2",
        r"y = \frac { a + 1 2 } { b } \left (",
        FORMULA + r" \\ { \quad }" * 300,
    ],
    ids=["digit", "order", "sign", "invented", "lost", "broken", "loop"],
)
def test_a_formula_that_differs_from_the_page_is_refused(read, written):
    page, requests = read(page_with(with_formula), f"{EVERYWHERE}{written}</formula>")
    assert (page.method, len(requests), "$" in page.markdown) == ("layout", 2, False)
    assert "a + 12" in page.markdown
    assert "misread 1 formula" in page.notes[0]


def test_stacked_equations_go_apart_and_keep_their_bold_letters(read):
    def with_another(page):
        for x, text, font in [(222, "F", "tibo"), (234, "= 2", "tiro"), (253, "y", "tiit")]:
            page.insert_text((x, 294), text, fontname=font, fontsize=14)

    page, requests = read(page_with(with_formula, with_another), FORMULA)
    assert (page.markdown.endswith(f"{LATEX}\n\n$$\\mathbf{{F}}=2y$$"), len(requests)) == (True, 1)


def test_without_the_model_the_layout_stands_says_so_and_is_redone_later(transcriber, attach):
    tries = []

    def offline(name):
        tries.append(name)
        raise UnusableModelError("It cannot be downloaded.")

    document = page_with(with_formula)
    document.fullcopy_page(0)
    events = transcriber(offline).pages(attach(document), TranscribeOptions(), {}, Action())
    pages = [event for event in events if isinstance(event, PageResult)]
    assert (len(pages), tries) == (2, ["granite-docling-258m"])
    for page in pages:
        assert (page.finished, is_current(page), "a + 12" in page.markdown) == (True, False, True)
        assert page.notes[0].endswith("granite-docling-258m failed: It cannot be downloaded.")


def test_stop_in_a_formula_leaves_the_page_undone(transcriber, attach):
    action, backend = Action(), ScriptedBackend(lambda _: FORMULA)
    file = attach(page_with(with_formula))
    for event in transcriber(lambda _: backend).pages(file, TranscribeOptions(), {}, action):
        assert isinstance(event, Status)
        if "Page 1 of 1 · Formula 1 of 1" in event.text:
            action.cancel()
    assert (len(backend.requests), action.cancelled) == (1, True)


@pytest.mark.parametrize(
    ("cells", "method"),
    [
        (CELLS.replace("250", "260").replace("North", "Nortb"), "layout+docling"),
        (CELLS + "<fcel>West<fcel>12<fcel>99<nl>", "layout"),
        (CELLS.replace("East<fcel>37<fcel>250", "37<fcel>250<fcel>East"), "layout"),
        (
            CELLS.replace("<nl>", "<ecel><nl>").replace("<fcel>250<ecel>", "<ecel><fcel>250"),
            "layout",
        ),
    ],
    ids=["misread", "invented", "moved", "shifted"],
)
def test_a_scanned_table_takes_the_models_grid_but_not_its_numbers(
    read, monkeypatch, cells, method
):
    page = page_with(with_table)[0]
    spans = [line["spans"][0] for b in page.get_text("dict")["blocks"] for line in b["lines"]]
    lines = [ocr.OcrLine(span["text"], span["bbox"], 1.0, ()) for span in spans]
    monkeypatch.setattr(ocr, "read_page", lambda picture: ocr.Scan(lines, (500, 500)))
    scanned = pymupdf.open()
    scanned.new_page(width=500, height=500).insert_image(page.rect, pixmap=page.get_pixmap(dpi=144))
    found, [request] = read(scanned, f"<otsl>{EVERYWHERE}{cells}</otsl>")
    assert (found.method, "OTSL" in prompt_of(request)) == (method, True)
    assert found.markdown.endswith(TABLE)


def test_doctags_become_markdown_with_the_pages_own_words_and_nothing_lost(read):
    def with_margins(page):
        page.insert_text((330, 30), "Invoice number HB-4471", fontsize=8)
        page.insert_text((72, 420), "Pay promptly.", fontname="hebo")
        page.insert_text((245, 485), "7", fontsize=8)

    doctags = [
        at("page_header", (330, 22, 420, 32), "Invoice number HB-4471"),
        at("text", (72, 120, 450, 200), PROSE.replace("arrival", "rival")),
        at("formula", (220, 240, 290, 275), FORMULA),
        at("otsl", (100, 300, 460, 396), CELLS.replace("<fcel>42", "<ecel><fcel>42")),
        at("page_footer", (245, 478, 250, 486), "7"),
        at("text", (72, 440, 200, 455), "Seen by hand"),
    ]
    document = page_with(with_formula, with_table, with_margins)
    reply = f"<doctag>{''.join(doctags)}</doctag>"
    page, [request] = read(document, reply, "model", "ibm-granite/granite-docling-258M")
    assert prompt_of(request) == "[user]<picture>Convert this page to docling."
    number, prose, formula, table, *rest = page.markdown.split("\n\n")
    assert (number, prose, formula) == ("Invoice number HB-4471", PROSE.strip(), LATEX)
    assert table == TABLE
    assert [text.strip("#* ") for text in rest] == ["Pay promptly.", "Seen by hand"]
    assert (page.method, page.left_out, page.fallback) == ("docling", ("7",), False)


def test_a_table_that_only_the_model_saw_keeps_its_spans(read):
    cells = CELLS.replace("Berths<ched>Fee", "Berths Fee<lcel>")
    page, _ = read(page_with(), at("otsl", (100, 300, 460, 396), cells), "docling")
    assert page.markdown.startswith(PROSE.strip())
    assert '<th colspan="2">Berths Fee</th>' in page.markdown
    assert "<td>&lt; 180</td>" in page.markdown


@pytest.mark.parametrize(
    "reply", ["A page.", "".join(at("text", (n, 1, n, 9), "and so on") for n in range(400))]
)
def test_a_page_that_loops_or_is_no_doctags_falls_back(read, reply):
    page, _ = read(page_with(), reply, "docling")
    assert (page.method, page.fallback, page.markdown) == ("layout", True, PROSE.strip())
    assert (page.cut_short, page.completion_tokens < 200) == (reply != "A page.", True)


@pytest.mark.real
def test_the_real_model_writes_a_fraction(tmp_path):
    page_with(with_formula).save(tmp_path / "a.pdf")
    with Runtime(Settings(docling="granite-docling-258m", device="cpu")) as runtime:
        file = runtime.files.attach(tmp_path / "a.pdf", "a.pdf")
        *_, page = runtime.transcriber.pages(file, TranscribeOptions(), {}, Action())
    assert (page.method, page.notes) == ("layout+docling", ())
    assert re.sub("[{}]", "", page.markdown).endswith(r"$$y=\fraca+12b$$")
