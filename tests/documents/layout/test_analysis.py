import pymupdf
import pytest

from tests.support.pages import PROSE, with_table
from vlm_demo.documents.layout.analysis import analyse_page
from vlm_demo.documents.layout.reader import without_furniture

pytestmark = pytest.mark.slow


def pages(count=1):
    document = pymupdf.open()
    for _ in range(count):
        document.new_page().insert_textbox((72, 120, 520, 300), PROSE)
    return document


def transcript(document, number=0, added=()):
    page = pymupdf.open(stream=document.tobytes())[number]
    return without_furniture(analyse_page(page, added), number + 1).markdown


def besides_prose(text):
    return " ".join(text.replace(PROSE.strip(), "").replace("#", "").replace("*", "").split())


@pytest.mark.parametrize("count", [1, 3])
def test_an_invoice_keeps_its_number_and_account_but_not_its_page_number(count):
    document = pages(count)
    for n, page in enumerate(document):
        page.insert_text((400, 40), f"Invoice number {417 + n}", fontsize=8)
        page.insert_text((72, 800), f"Account 7741-{93 * n}", fontsize=8)
        page.insert_text((470, 800), f"Page {n + 1} of {count}", fontsize=8)
    assert besides_prose(transcript(document)) == "Invoice number 417 Account 7741-0"


def test_an_account_that_heads_every_page_stays_on_the_first():
    document = pages(3)
    for page in document:
        page.insert_text((400, 40), "Account 7741-0093", fontsize=8)
        page.insert_text((72, 800), "Annual statement 2024", fontsize=8)
    kept = [besides_prose(transcript(document, number)) for number in range(3)]
    assert kept == ["Account 7741-0093", "", ""]


def test_invoices_that_are_numbered_in_turn_keep_their_numbers():
    document = pages(2)
    for n, page in enumerate(document):
        page.insert_text((400, 40), f"Invoice no. {7 + n}", fontsize=8)
        page.insert_text((400, 800), f"Harbour Office, page no. {1 + n}", fontsize=8)
    assert besides_prose(transcript(document)) == "Invoice no. 7"


@pytest.mark.parametrize("number", [0, 3])
def test_a_header_goes_if_it_repeats_on_alternate_pages_with_a_page_number(number):
    document = pages(4)
    for n, page in enumerate(document):
        header = f"{n + 5} Journal of Harbours" if n % 2 else f"Okafor on tides {n + 5}"
        page.insert_text((72, 40), header, fontsize=8)
    assert besides_prose(transcript(document, number)) == ""


def test_the_unit_under_each_pages_own_title_is_no_running_header():
    document = pages(2)
    for page, title in zip(document, ("Income", "Cash Flows"), strict=True):
        page.insert_text((72, 50), f"Statements of {title}", fontname="hebo")
        page.insert_text((72, 63), "$ in millions", fontname="heit")
    assert besides_prose(transcript(document)) == "Statements of Income $ in millions"


def test_another_page_tells_how_a_broken_word_is_spelt():
    document = pages(9)
    document[0].insert_text((72, 400), f"{PROSE[:66]}for a third-\nparty claim {PROSE[:66]}")
    document[8].insert_text((72, 400), "Third-party cover")
    assert "for a third-party claim" in transcript(document)


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_tables_cells_hold_what_they_show_on_a_cropped_and_turned_page(rotation):
    document = pages()
    page = document[0]
    with_table(page)
    page.insert_text((364.5, 360), "9", fontsize=7)
    page.insert_text((260, 340), "77", color=(1, 1, 1))
    page.draw_line((226, 360), (238, 360))
    page.insert_text((72, 700), "Cropped away")
    page.add_text_annot((500, 300), "Check these")
    page.set_cropbox(pymupdf.Rect(40, 60, 560, 600))
    page.set_rotation(rotation)
    assert besides_prose(transcript(document)).endswith(
        "| North | 42 | < 180 | | East | ~~37~~ | 250⁹ | | South | 55 | 215 | Comment: Check these"
    )


@pytest.mark.parametrize("is_scan", [False, True])
def test_a_receipts_items_stay_beside_their_prices(is_scan):
    document, lines = pymupdf.open(), []
    page = document.new_page(width=300, height=400)
    rows = [("Tomato soup", "$6.50"), ("Cheese toastie", "$8.25"), ("TOTAL", "$14.75")]
    for x, column in zip((20, 230), zip(*rows, strict=True), strict=True):
        for y, text in zip((100, 120, 170), column, strict=True):
            if is_scan:
                box = (x / 300, (y - 11) / 400, (x + 6 * len(text)) / 300, (y + 3) / 400)
                lines.append((text, box))
            else:
                page.insert_text((x, y), text)
    found = transcript(document, added=lines).replace("|", " ").splitlines()
    assert {" ".join(row) for row in rows} <= {" ".join(line.split()) for line in found}


@pytest.mark.parametrize("note", ["$ in millions", "Figures in thousands of euros"])
def test_the_note_under_a_title_is_no_heading(note):
    document = pages()
    document[0].insert_text((72, 96), "Statements of Income", fontname="hebo", fontsize=13)
    document[0].insert_text((72, 111), note, fontname="heit", fontsize=13)
    headings = [line for line in transcript(document).splitlines() if line.startswith("#")]
    assert headings == ["# Statements of Income"]


def test_bold_and_italics_are_marked_across_lines():
    document = pages()
    html = "<p>Boats <b>must be <i>tied</i> up before the harbour closes</b> at <i>dusk.</i></p>"
    document[0].insert_htmlbox((72, 300, 250, 400), html)
    assert transcript(document).endswith(
        "Boats **must be** ***tied*** **up before the harbour closes** at *dusk.*"
    )


@pytest.mark.parametrize(
    ("html", "meant"),
    [
        (
            "<i>Plan B<sup>2</sup> has 40 m<sup>2</sup> as a rule.</i>",
            "Plan B² has 40 m² as a rule.",
        ),
        ("<i>m = 1,000 kg</i>", "m = 1,000 kg"),
        ("<i>Q</i> = $5,000", "Q = $5,000"),
    ],
)
def test_italic_prose_and_prices_are_no_formulas(html, meant):
    document = pages()
    document[0].insert_htmlbox((72, 300, 500, 400), html)
    blocks = analyse_page(pymupdf.open(stream=document.tobytes())[0])
    assert (besides_prose(blocks[-1].text), blocks[-1].regions) == (meant, ())


def test_a_printed_asterisk_is_escaped_only_where_it_would_be_markup():
    document = pages()
    document[0].insert_htmlbox((72, 300, 500, 400), "Boxes of 2*3*4 cm are <b>free</b> today.")
    document[0].insert_text((72, 500), "Fees* are in the file fees_2024.")
    text = transcript(document)
    assert r"Boxes of 2\*3\*4 cm are **free** today." in text
    assert "Fees* are in the file fees_2024." in text


def test_a_page_is_measured_alike_after_another_was_analysed():
    pymupdf.TOOLS.unset_quad_corrections(False)
    transcript(pages())
    assert not pymupdf.TOOLS.unset_quad_corrections()


def typeset(page, pieces, x=72):
    """A piece that begins with ^ or _ is raised or lowered, and a lone letter is italic."""
    for piece in pieces:
        rise, text = {"^": 4, "_": -2}.get(piece[0], 0), piece.lstrip("^_")
        style = {"fontname": "tiit" if text.isalpha() else "tiro", "fontsize": 8 if rise else 11}
        page.insert_text((x, 260 - rise), text, **style)
        x += pymupdf.get_text_length(text, **style)


@pytest.mark.parametrize(
    ("pieces", "meant"),
    [
        (
            ["The depth (where ", "d", "_i", " = 2", "x", "^n", " + 1), at low tide, is known."],
            "The depth (where $d_{i}=2x^{n}+1$), at low tide, is known.",
        ),
        (
            ["It covers 40 m", "^2", " and costs $5, so that ", "p", " < 0.05 in each year."],
            "It covers 40 m² and costs $5, so that *p* < 0.05 in each year.",
        ),
        (
            ["It is (", "n", "^2", "-fold) larger than the last one was."],
            "It is ($n^{2}$-fold) larger than the last one was.",
        ),
        (["E", " = ", "mc", "^2"], "$$E=mc^{2}$$"),
    ],
    ids=["inline", "prose", "in a word", "alone"],
)
def test_a_formula_along_one_line_is_latex_and_prose_is_not(pieces, meant):
    document = pages()
    typeset(document[0], pieces, 270 if meant.startswith("$$") else 72)
    assert transcript(document).endswith(meant)
