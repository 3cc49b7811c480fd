"""Real OCR of scans, as chat and search see them and as transcription does."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymupdf
import pytest
from cachetools import cached
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from tests.support.files import text_picture
from tests.support.pages import LETTER, SCRIPTS, printed, scan
from tests.support.scans import without_tesseract
from vlm_demo.core.limits import Limits
from vlm_demo.documents import ocr
from vlm_demo.documents.documents import Documents, IndexCache
from vlm_demo.documents.layout.reader import LayoutReader, is_blank
from vlm_demo.documents.ocr import engine
from vlm_demo.documents.search.terms import terms

pytestmark = pytest.mark.slow
FOOTER = "This copy was made for the records office and may not be passed on. " * 7


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    """OCR's time follows the pixels, and these pages are small."""
    monkeypatch.setattr(ocr, "page_picture", lambda media, page, _: media.picture(page, 700_000))


@pytest.fixture
def _read_once(monkeypatch):
    """Search and transcription give OCR the same picture."""
    monkeypatch.setattr(ocr, "read_page", cached({}, key=Image.Image.tobytes)(ocr.read_page))


@pytest.fixture(scope="module")
def layout():
    reader = LayoutReader(Limits())
    yield reader
    reader.close()


@pytest.fixture
def opened(user_files, tmp_path):
    def as_pdf(picture, area=(0, 0, 420, 300), text=""):
        png = io.BytesIO()
        picture.save(png, "PNG")
        with pymupdf.open() as document:
            page = document.new_page(width=420, height=500)
            page.insert_image(area, stream=png.getvalue())
            assert page.insert_textbox((30, 400, 390, 495), text, fontsize=8) >= 0
            document.save(tmp_path / "a.pdf")
        attachment = user_files.attach(tmp_path / "a.pdf", "a.pdf")
        return user_files.open(attachment, {}).media, attachment.digest

    return as_pdf


def words(*texts):
    return " ".join(texts).replace("#", "").split()


def lines_of(picture):
    return [line.text for row in ocr.read_page(picture).rows() for line in row]


def grainy(picture):
    """On paper that is lit unevenly."""
    pixels = np.asarray(picture.convert("L")) * np.linspace(0.78, 0.95, picture.width)
    pixels += np.random.default_rng(0).normal(0, 1, pixels.shape)
    return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")


@pytest.mark.parametrize(("name", "turn"), [("Russian", 180), ("Korean", 90), ("Arabic", 0)])
@pytest.mark.usefixtures("_read_once")
def test_other_scripts_are_searched_and_transcribed(opened, layout, name, turn):
    media, digest = opened(printed(SCRIPTS[name]).rotate(-turn, expand=True), (0, 0, 420, 420))
    documents = Documents()
    assert documents.text(media, digest, 1).text.splitlines() == list(SCRIPTS[name])
    assert [word.text for word in documents.words(media, digest, 1)] == words(*SCRIPTS[name])
    found = layout.read(media, 1)
    assert (words(found.markdown), found.turn, found.unread) == (words(*SCRIPTS[name]), turn, None)


def test_scripts_may_share_a_page_and_a_line():
    lines = [*LETTER[:2], "Получатель платежа Harbour Limited", SCRIPTS["Korean"][0]]
    assert lines_of(printed(lines)) == lines


@pytest.mark.usefixtures("_read_once")
def test_a_faint_script_with_no_model_is_neither_blank_nor_garbage(opened, layout, monkeypatch):
    monkeypatch.setattr("vlm_demo.documents.ocr.tesseract.scripts", lambda: ("Cyrillic", "Hangul"))
    media, digest = opened(printed(SCRIPTS["Georgian"], "#eeeeee"))
    text, found = Documents().text(media, digest, 1), layout.read(media, 1)
    assert (text.text, text.unread, text.is_blank) == ("", "most", False)
    assert (found.markdown, found.unread, is_blank(media, 1)) == ("", "most", False)


def test_a_saved_index_is_read_again_once_tesseract_is_installed(opened, tmp_path, monkeypatch):
    file, cache = opened(printed([*LETTER, SCRIPTS["Russian"][0]])), IndexCache(tmp_path / "index")
    with without_tesseract(monkeypatch):
        documents = Documents(cache)
        assert documents.index(*file).wait(120)
        text = documents.text(*file, 1)
        assert (text.text.splitlines(), text.unread) == (list(LETTER), "some")
    assert Documents(cache).text(*file, 1).text.endswith(SCRIPTS["Russian"][0])


@pytest.mark.parametrize(
    ("make", "lines"),
    [
        (lambda: scan(ink="#f8f8f8"), LETTER),
        (lambda: grainy(scan(ink="#e8e8e8").filter(ImageFilter.GaussianBlur(1.2))), LETTER),
        (lambda: printed(SCRIPTS["Russian"], "#f0f0f0"), SCRIPTS["Russian"]),
    ],
    ids=["barely there", "soft, on shaded paper", "Russian"],
)
@pytest.mark.usefixtures("_read_once")
def test_faint_writing_is_read(opened, make, lines):
    media, digest = opened(make(), (0, 0, 420, 500))
    assert not is_blank(media, 1)
    assert terms(Documents().text(media, digest, 1).text) == terms(" ".join(lines))


def test_a_faint_drawing_is_not_blank_but_grain_and_blurred_show_through_are(opened):
    drawing = scan([])
    ImageDraw.Draw(drawing).line((80, 600, 300, 100, 560, 500), "#eeeeee", 4)
    behind = ImageOps.mirror(scan(ink="#c8c8c8")).filter(ImageFilter.GaussianBlur(3))
    pictures = (drawing, grainy(scan([])), grainy(behind))
    found = [is_blank(opened(each, (0, 0, 420, 470))[0], 1) for each in pictures]
    assert found == [False, True, True]


def test_print_that_shows_through_is_left_out_of_a_written_page():
    picture = ImageOps.mirror(scan(ink="#d8d8d8"))
    ImageDraw.Draw(picture).text((60, 500), "Notes for the crew", "black", font_size=26)
    found = ocr.read_page(picture)
    assert ([line.text for line in found.lines], found.unread) == (["Notes for the crew"], None)


def test_a_scan_beside_longer_text_is_read_though_it_lies_another_way(opened, layout):
    media, digest = opened(scan().rotate(90, expand=True), (60, 40, 360, 340), FOOTER)
    text = Documents().text(media, digest, 1)
    assert (text.reason, text.ocr.splitlines()) == ("pictured", list(LETTER))
    transcript = " ".join(words(layout.read(media, 1).markdown))
    assert " ".join(LETTER) in transcript
    assert transcript.count("records office") == 7


def test_a_footer_in_the_picture_does_not_decide_which_way_up_a_page_is():
    picture = scan(LETTER[:2], size=(900, 900)).rotate(-90)
    footer = "Sent by the records office on the first of March, and not to be passed on to anyone"
    ImageDraw.Draw(picture).text((20, 850), footer, "black", font_size=22)
    assert lines_of(picture) == [*LETTER[:2], footer]


def test_pages_that_are_read_side_by_side_do_not_mix(monkeypatch):
    def read(picture):
        with ocr.side_by_side():
            return [each.text for each in engine.recognise(engine.find_strips(picture))]

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(read, map(text_picture, ["Total 4821", "Tax 97"])))
    assert found == [["Total 4821"], ["Tax 97"]]
