import io

import pymupdf
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.support.pages import LETTER, PROSE, scan
from vlm_demo.core.limits import Limits
from vlm_demo.documents import ocr
from vlm_demo.documents.layout.reader import LayoutReader, is_blank
from vlm_demo.media.reader import MediaReader

pytestmark = pytest.mark.slow
PAPER = "#e8e0c8"


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    """OCR's time follows the pixels, and these pages are small."""
    monkeypatch.setattr(ocr, "page_picture", lambda media, page, _: media.picture(page, 700_000))


@pytest.fixture(scope="module")
def readers():
    media, layout = MediaReader(Limits()), LayoutReader(Limits())
    yield media, layout
    media.close()
    layout.close()


@pytest.fixture
def opened(readers, tmp_path):
    def save(picture_or_document):
        path = tmp_path / ("a.png" if isinstance(picture_or_document, Image.Image) else "a.pdf")
        picture_or_document.save(path)
        return readers[0].open(path, path.name)

    return save


@pytest.fixture
def read(readers, opened):
    return lambda source, page=1: readers[1].read(opened(source), page)


def pdf_of(picture):
    png, document = io.BytesIO(), pymupdf.open()
    picture.save(png, "PNG")
    page = document.new_page(width=picture.width / 2, height=picture.height / 2)
    page.insert_image(page.rect, stream=png.getvalue())
    return document


def words(markdown):
    return markdown.replace("#", "").split()


def test_columns_are_read_in_turn_without_the_running_header_and_footer(read):
    document = pymupdf.open()
    for number in (1, 2):
        page = document.new_page(width=612, height=792)
        page.insert_text((72, 40), "Journal of Harbours, volume 9", fontsize=8)
        page.insert_text((300, 765), str(number + 70), fontsize=8)
        for left, word in ((320, "right"), (72, "left")):
            text = " ".join(f"{word} column {number} goes on" for _ in range(60))
            assert page.insert_textbox((left, 100, left + 220, 700), text, fontsize=10) > 0
    text = read(document, 2).markdown
    assert text.rindex("left") < text.index("right")
    assert set(words(text)) == {"left", "right", "column", "2", "goes", "on"}


def test_a_table_keeps_its_rows(read):
    document = pymupdf.open()
    page = document.new_page()
    rows = [
        ("Port", "Boats", "Fare"),
        *((f"Pier {c}", f"1{n}", "4.50") for n, c in enumerate("ABCD")),
    ]
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            page.draw_rect((100 + 120 * x, 200 + 24 * y, 220 + 120 * x, 224 + 24 * y))
            page.insert_text((106 + 120 * x, 216 + 24 * y), cell)
    found = read(document)
    assert "| Pier C | 12 | 4.50 |" in found.markdown
    assert found.is_table


@pytest.mark.parametrize("flag", [0, 90])
def test_a_text_layer_is_turned_upright_whatever_the_rotation_flag(read, flag):
    document = pymupdf.open()
    page = document.new_page()
    page.insert_textbox((150, 200, 450, 600), "\n".join(LETTER), rotate=90)
    page.set_rotation(flag)
    found = read(document)
    assert (words(found.markdown), found.turn) == (words(" ".join(LETTER)), (270 + flag) % 360)


@pytest.mark.parametrize(("turn", "as_pdf"), [(180, True), (270, False)])
def test_a_turned_scan_comes_out_upright(read, turn, as_pdf):
    picture = scan().rotate(-turn, expand=True)
    found = read(pdf_of(picture) if as_pdf else picture)
    assert (words(found.markdown), found.turn) == (words(" ".join(LETTER)), turn)


def test_a_stamped_scan_gives_its_body_and_the_stamp_once(read):
    document = pdf_of(scan())
    document[0].insert_text((30, 220), "Received on Monday")
    assert words(read(document).markdown) == words(" ".join([*LETTER, "Received on Monday"]))


@pytest.mark.parametrize("hiding", [{"render_mode": 3}, {"overlay": False}])
def test_a_poor_hidden_layer_gives_way_to_ocr(read, hiding):
    document = pdf_of(scan())
    document[0].insert_text((30, 110), "Tlie harhour offlce opeus at seveu", **hiding)
    assert words(read(document).markdown) == words(" ".join(LETTER))


def test_a_scans_running_header_goes_and_a_footer_printed_once_stays(read):
    scanned = pymupdf.open()
    for number in range(2):
        page = pymupdf.open().new_page()
        page.insert_textbox((72, 120, 520, 300), PROSE[:200])
        page.insert_text((72, 40), "Journal of Harbours", fontsize=10)
        page.insert_text((72, 805), f"Account 7741-{93 + 400 * number}", fontsize=10)
        scanned.new_page().insert_image(page.rect, pixmap=page.get_pixmap(dpi=100))
    text = read(scanned).markdown
    assert ("Journal" in text, "7741-93" in text) == (False, True)


def test_a_picture_that_is_no_page_keeps_what_stands_at_its_edge(read):
    picture = scan(LETTER[:1], size=(640, 400))
    ImageDraw.Draw(picture).text((310, 375), "7", "black", font_size=20)
    assert words(read(picture).markdown)[-1] == "7"


def dusty():
    picture = scan([], paper=PAPER, size=(1200, 1600))
    for x, y in ((300, 400), (900, 1300)):
        ImageDraw.Draw(picture).ellipse((x, y, x + 6, y + 6), "black")
    ImageDraw.Draw(picture).ellipse((50, 700, 86, 736), "black")  # a punched hole
    return picture


@pytest.mark.parametrize(
    ("make", "blank"),
    [
        (lambda: scan([], paper=PAPER), True),
        (lambda: pdf_of(ImageOps.mirror(scan(ink="#dad2ba", paper=PAPER))), True),
        (lambda: ImageOps.mirror(scan(ink="#b8b098", paper=PAPER)), True),
        (dusty, True),
        (lambda: scan(ink="#b8b098", paper=PAPER), False),
        (lambda: scan(["End"], size=(1200, 1600)), False),
        (lambda: scan(ink="white", paper="black"), False),
    ],
    ids=["tinted", "show-through", "strong show-through", "dust", "faded", "one word", "negative"],
)
def test_only_a_page_with_no_writing_of_its_own_is_blank(opened, make, blank):
    assert is_blank(opened(make()), 1) is blank
