import io
import subprocess
import sys

import pymupdf
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.files import text_picture, write_pdf
from tests.support.scans import ScriptedOcr, write_mixed_pdf
from vlm_demo.core.errors import InputError
from vlm_demo.documents import ocr
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import OcrLine, Scan, engine
from vlm_demo.documents.page_text import PageText, is_nonsense, needs_ocr
from vlm_demo.media.file import Survey

SENTENCE = "The quarterly revenue of the northern region rose to 4821 thousand"


@pytest.fixture
def opened(user_files):
    def open_file(path):
        attachment = user_files.attach(path, path.name)
        return user_files.open(attachment, {}).media, attachment.digest

    return open_file


def has_ink(image, box):
    left, top, right, bottom = box
    width, height = image.size
    crop = image.crop((left * width, top * height, right * width, bottom * height))
    return crop.convert("L").getextrema()[0] < 100


def test_a_function_from_another_package_runs_on_a_page_in_the_worker(opened, tmp_path):
    media, _ = opened(write_pdf(tmp_path / "a.pdf", ["One", "Two"]))
    assert media.run("pymupdf:Page.get_text", 2, option="words")[0][4] == "Two"
    with pytest.raises(InputError, match=r"(?i)page 1 of a\.pdf"):
        media.run("pymupdf:Page.get_text", 1, no_such_argument=1)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_words_stand_where_a_turned_and_cropped_page_shows_them(opened, tmp_path, rotation):
    with pymupdf.open() as document:
        page = document.new_page()
        page.insert_text((120, 200), "Total")
        page.set_cropbox(pymupdf.Rect(100, 150, 500, 700))
        page.set_rotation(rotation)
        document.save(tmp_path / "a.pdf")
    media, digest = opened(tmp_path / "a.pdf")
    (word,) = Documents().words(media, digest, 1)
    assert word.text == "Total"
    assert has_ink(media.picture(1, 200_000), word.box)


@pytest.mark.parametrize(
    "text",
    [
        SENTENCE,
        "Strč prst skrz krk, řekl učitel žákům, když přišli čtvrtého dne do školy.",
        "Chrząszcz brzmi w trzcinie w Szczebrzeszynie, a Szczebrzeszyn z tego słynie.",
        "公司二〇一八年的营业收入比上一年增长了百分之十二，主要来自海外市场的销售。",
        "Выручка компании за прошлый год выросла на двенадцать процентов.",
        "12.5 13.1 14.8 15.0 16.2 17.9 18.4 19.3 20.1 21.7 22.6 23.0",
        "",
    ],
)
def test_real_languages_and_tables_are_not_nonsense(text):
    assert not is_nonsense(text)


@pytest.mark.parametrize(
    "text",
    [
        "".join(chr(ord(c) - 29) if c.isalpha() else c for c in SENTENCE * 2),
        "\ue041\ue042\ue043 \ue044\ue045",
        "Выручка компании за прошлый год выросла на двенадцать".encode("cp1251").decode("latin-1"),
    ],
)
def test_glyph_codes_are_nonsense(text):
    assert is_nonsense(text)


def test_only_pages_that_show_more_than_their_text_need_ocr():
    assert needs_ocr(Survey("")) is None
    assert needs_ocr(Survey("Short", picture_share=0.02)) is None
    assert needs_ocr(Survey(SENTENCE * 10, picture_share=1)) is None
    assert needs_ocr(Survey(SENTENCE * 10, picture_share=0.4)) == "pictured"
    assert needs_ocr(Survey("", shapes=30)) == "missing"
    assert needs_ocr(Survey("Received 3 May", picture_share=1)) == "partial"


@pytest.mark.parametrize(
    ("top", "sentences", "watermark", "reason"),
    [(345, 8, "", "partial"), (345, 8, "COPY", "partial"), (80, 20, "", None)],
)
def test_a_long_footer_does_not_pass_for_the_text_of_a_pictured_page(
    opened, tmp_path, top, sentences, watermark, reason
):
    with pymupdf.open(write_mixed_pdf(tmp_path / "scan.pdf", [None])) as document:
        text = f"{SENTENCE}. " * sentences
        assert document[0].insert_textbox((10, top, 290, 400), text, fontsize=6) >= 0
        document[0].insert_text((40, 220), watermark, fontsize=80)
        document.save(tmp_path / "a.pdf")
    media, _ = opened(tmp_path / "a.pdf")
    assert needs_ocr(media.survey(1)) == reason


@pytest.mark.slow
def test_a_turned_scan_is_read_in_order_with_words_where_it_shows_them(
    opened, tmp_path, monkeypatch
):
    lines = ["Invoice for repairs", "Total due 7731 euros", "Thank you for the order"]
    upright, font = Image.new("RGB", (700, 500), "white"), ImageFont.load_default(36)
    for row, line in enumerate(lines):
        ImageDraw.Draw(upright).text((40, 40 + 70 * row), line, "black", font)
    upright.rotate(270, expand=True).save(tmp_path / "a.png")
    monkeypatch.delattr("vlm_demo.documents.ocr.tesseract.recognise")  # Latin print needs none
    media, digest = opened(tmp_path / "a.png")
    documents = Documents()
    assert documents.text(media, digest, 1).text.splitlines() == lines
    words = documents.words(media, digest, 1)
    assert [word.text for word in words] == " ".join(lines).split()
    assert all(has_ink(media.picture(1, 350_000), word.box) for word in words)


def test_a_layer_that_only_looks_like_nonsense_is_kept_once_ocr_agrees():
    codes = "XKCD BRTZ MNPQ WXTZ GHJK LMNB VCXZ QWRT PLKJ"
    page = PageText.surveyed(Survey(codes))
    assert page.text == ""
    assert page.with_ocr(Scan([OcrLine(codes, (0, 0, 9, 9), 1, ())], (9, 9))).trusted_layer == codes


def test_comments_outlive_a_layer_of_nonsense():
    page = PageText.surveyed(Survey("\ue041" * 50 + "\nComment: paid", comments=("Comment: paid",)))
    scan = Scan([OcrLine("Total 4821", (0, 0, 9, 9), 1, ())], (9, 9))
    assert page.with_ocr(scan).text == "Total 4821\nComment: paid"


@pytest.mark.parametrize(("turn", "corner"), [(0, (0, 0)), (90, (0.9, 0)), (180, (0.9, 0.9))])
def test_a_scans_boxes_are_turned_back_onto_the_page(turn, corner):
    assert Scan([], (10, 10), turn).on_page((0, 0, 1, 1))[:2] == pytest.approx(corner)


def test_a_font_with_no_unicode_map_is_read_by_ocr(opened, tmp_path, monkeypatch):
    ScriptedOcr(monkeypatch, SENTENCE)
    with pymupdf.open() as document:
        page = document.new_page(width=500, height=300)
        font = page.insert_font("own", fontbuffer=pymupdf.Font("tiro").buffer)
        page.insert_text((20, 100), SENTENCE, fontname="own", fontsize=14)
        document.subset_fonts()
        document.xref_set_key(font, "ToUnicode", "null")
        document.save(tmp_path / "a.pdf")
    media, digest = opened(tmp_path / "a.pdf")
    assert "revenue" not in media.text(1)
    text = Documents().text(media, digest, 1)
    assert (text.reason, text.text) == ("nonsense", SENTENCE)


@pytest.mark.slow
def test_the_body_of_a_scan_under_a_digital_stamp_is_read(opened, tmp_path):
    png = io.BytesIO()
    text_picture("Total 4821", (800, 480)).save(png, "PNG")
    with pymupdf.open() as document:
        page = document.new_page(width=500, height=300)
        page.insert_image(page.rect, stream=png.getvalue())
        page.insert_text((20, 30), "Received by accounts")
        document.save(tmp_path / "a.pdf")
    media, digest = opened(tmp_path / "a.pdf")
    documents = Documents()
    expected = ["Received", "by", "accounts", "Total", "4821"]
    assert documents.text(media, digest, 1).text.split() == expected
    words = documents.words(media, digest, 1)
    assert [word.text for word in words] == expected
    assert all(has_ink(media.picture(1, 200_000), word.box) for word in words)


@pytest.mark.slow
def test_ocr_reads_a_picture_silently_without_a_desktop_library():
    program = """
import psutil
from tests.support.files import text_picture
from vlm_demo.documents.ocr import read_page
print([line.text for line in read_page(text_picture("Total 4821")).lines])
maps = getattr(psutil.Process(), "memory_maps", list)()
print([each.path for each in maps if "libGL." in each.path])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("['Total 4821']\n[]\n", "")


def test_ocr_that_cannot_be_imported_says_why(monkeypatch):
    class Broken:
        def __getattr__(self, name):
            raise ImportError("libGL.so.1: cannot open shared object file")

    monkeypatch.setitem(sys.modules, "rapidocr", Broken())
    engine._engine.cache_clear()
    with pytest.raises(ocr.OcrError, match=r"libGL.*opencv-python-headless"):
        ocr.read_page(text_picture("7"))
