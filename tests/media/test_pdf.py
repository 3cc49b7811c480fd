import numpy as np
import pymupdf
import pytest

from tests.support.files import write_pdf
from vlm_demo.core.errors import InputError, PasswordError


@pytest.fixture
def document():
    with pymupdf.open() as new:
        yield new


@pytest.fixture
def reopened(reader, document, tmp_path):
    def save_and_open(**options):
        document.save(tmp_path / "a.pdf", **options)
        return reader.open(tmp_path / "a.pdf", "a.pdf")

    return save_and_open


def test_each_page_has_its_own_text_and_picture(reader, tmp_path):
    file = reader.open(write_pdf(tmp_path / "a.pdf", ["first", "", "third"]), "a.pdf")
    assert [file.text(page) for page in (1, 2, 3)] == ["first", "", "third"]
    assert [np.asarray(file.picture(page, 200_000)).min() for page in (1, 2, 3)] == [0, 255, 0]


def test_a_scan_has_a_picture_and_no_text(reader, tmp_path):
    file = reader.open(write_pdf(tmp_path / "a.pdf", ["42"], as_pictures=True), "a.pdf")
    assert file.text(1) == ""
    assert np.asarray(file.picture(1, 200_000)).min() == 0


def test_size_and_picture_follow_rotation_and_cropping(document, reopened):
    page = document.new_page(width=400, height=800)
    page.draw_rect((0, 0, 100, 100), fill=(1, 0, 0))
    page.set_cropbox((0, 0, 200, 400))
    page.set_rotation(90)
    file = reopened()
    picture = file.picture(1, 80_000)
    assert file.size(1) == picture.size == (400, 200)
    assert file.sizes() == [(400, 200)]
    assert picture.getpixel((390, 10)) == (255, 0, 0)


@pytest.mark.parametrize("size", [(3421, 1890), (14400, 14400), (612, 792), (3, 3), (200, 14400)])
def test_any_page_is_rendered_to_fill_the_budget(document, reopened, size):
    document.new_page(width=size[0], height=size[1])
    picture = reopened().picture(1, 500_000)
    assert 490_000 < picture.width * picture.height <= 500_000
    assert picture.width / picture.height == pytest.approx(size[0] / size[1], rel=0.02)


def test_resolution_has_a_default_and_a_ceiling(document, reopened):
    document.new_page(width=612, height=792)
    file = reopened()
    assert file.picture(1).size == (1758, 2275)
    assert file.picture(1, 10**10).size == (2550, 3300)
    assert file.picture(1, 1).size == (1, 1)


@pytest.mark.parametrize("rotation", [0, 90])
def test_text_runs_from_heading_through_columns_to_footer(document, reopened, rotation):
    page = document.new_page()
    page.insert_text((50, 780), "footer " * 13)
    for x, column in [(50, "left"), (320, "right")]:
        page.insert_text((x, 200), f"{column} top")
        page.insert_text((x, 400), f"{column} bottom")
    page.insert_text((50, 60), "heading " * 11)
    page.set_rotation(rotation)
    lines = [line.split()[:2] for line in reopened().text(1).splitlines()]
    assert [" ".join(words) for words in lines] == [
        "heading heading",
        "left top",
        "left bottom",
        "right top",
        "right bottom",
        "footer footer",
    ]


def test_a_table_row_stays_on_one_line(document, reopened):
    page = document.new_page()
    for y, row in [(100, ("Tea", "4")), (114, ("Coffee", "12"))]:
        page.insert_text((50, y), row[0])
        page.insert_text((200, y), row[1])
    assert reopened().text(1) == "Tea  4\nCoffee  12"


def test_control_characters_are_removed(document, reopened):
    document.new_page().insert_text((50, 50), "to\x01tal\x1b 5")
    assert reopened().text(1).replace("\ufffd", "") == "total 5"


def test_form_fields_without_printed_labels_are_given_by_name(document, reopened):
    page = document.new_page()
    fields = [
        ("Surname", pymupdf.PDF_WIDGET_TYPE_TEXT, "Okafor"),
        ("Married", pymupdf.PDF_WIDGET_TYPE_CHECKBOX, True),
        ("Retired", pymupdf.PDF_WIDGET_TYPE_CHECKBOX, False),
    ]
    for row, field in enumerate(fields):
        widget = pymupdf.Widget()
        widget.field_name, widget.field_type, widget.field_value = field
        widget.rect = pymupdf.Rect(50, 50 + 40 * row, 200, 70 + 40 * row)
        page.add_widget(widget)
    assert reopened().text(1).endswith("Surname: Okafor\nMarried: [x]\nRetired: [ ]")


def test_a_locked_file_stays_locked_after_someone_opens_it(reader, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["secret"], password="sésame")
    unlocked = reader.open(path, "a.pdf", "sésame")
    assert unlocked.text(1) == "secret"
    for missing in (None, ""):
        with pytest.raises(PasswordError, match=r"a\.pdf is locked"):
            reader.open(path, "a.pdf", missing)
    for wrong in ("sesame", "\udce9", "x" * 5000):
        with pytest.raises(PasswordError, match=r"password for a\.pdf is wrong"):
            reader.open(path, "a.pdf", wrong)
    assert np.asarray(unlocked.picture(1, 200_000)).min() == 0


def test_a_file_with_only_an_owner_password_just_opens(document, reopened, reader, tmp_path):
    document.new_page().insert_text((50, 50), "open")
    file = reopened(encryption=pymupdf.PDF_ENCRYPT_AES_256, owner_pw="owner", permissions=0)
    assert file.text(1) == "open"
    assert reader.open(tmp_path / "a.pdf", "a.pdf", "meant for another file").text(1) == "open"


@pytest.mark.parametrize(
    "junk", [b"\xef\xbb\xbf\n", b"<!DOCTYPE html><html><b>Warning</b>", b"x" * 3000], ids=len
)
def test_junk_before_the_header_is_skipped(reader, tmp_path, junk):
    path = write_pdf(tmp_path / "a.pdf", ["one", "two"])
    path.write_bytes(junk + path.read_bytes())
    assert reader.open(path, "a.pdf").text(2) == "two"


def test_a_repaired_file_says_so_and_prints_nothing(make_reader, tmp_path, capfd):
    path = write_pdf(tmp_path / "a.pdf", ["one"])
    path.write_bytes(path.read_bytes().split(b"\nxref")[0])
    file = make_reader().open(path, "a.pdf")
    assert file.text(1) == "one"
    assert file.notes == ("a.pdf is damaged and was repaired; parts of it may be missing.",)
    assert capfd.readouterr() == ("", "")


def test_a_file_without_pages_is_refused(reader, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [""])
    path.write_bytes(path.read_bytes().replace(b"/Count 1/Kids[4 0 R]", b"/Count 0/Kids[     ]"))
    with pytest.raises(InputError, match=r"a\.pdf has no pages"):
        reader.open(path, "a.pdf")


def test_the_page_limit_is_named(make_reader, tmp_path):
    reader = make_reader(pdf_pages=2)
    assert reader.open(write_pdf(tmp_path / "a.pdf", ["", ""]), "a.pdf").page_count == 2
    with pytest.raises(InputError, match=r"b\.pdf is over the limit of 2 pages"):
        reader.open(write_pdf(tmp_path / "b.pdf", ["", "", ""]), "b.pdf")


def test_a_replaced_file_is_read_afresh(reader, tmp_path):
    assert reader.open(write_pdf(tmp_path / "a.pdf", ["old"]), "a.pdf").text(1) == "old"
    assert reader.open(write_pdf(tmp_path / "a.pdf", ["newer"]), "a.pdf").text(1) == "newer"


def test_a_cut_off_scan_with_nothing_left_to_show_is_refused(reader, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["42"], as_pictures=True)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"a\.pdf is damaged .*no page could be recovered"):
        reader.open(path, "a.pdf")
