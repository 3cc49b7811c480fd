import json

import pytest
from PIL import Image

from tests.support.files import text_picture, write_pdf, write_video


def test_a_turned_photo_is_reported_and_written_upright(command, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    text_picture("7", (300, 200)).save(tmp_path / "p.jpg", exif=exif)
    result = command("inspect", tmp_path / "p.jpg", "--json", "--out", tmp_path / "out")
    report = json.loads(result.out)
    assert (report["kind"], report["pages"]) == (
        "image",
        [{"page": 1, "width": 200, "height": 300}],
    )
    assert Image.open(tmp_path / "out" / "1.png").size == (200, 300)


def test_a_locked_pdf_needs_its_password_and_is_measured_in_points(command, tmp_path):
    path = write_pdf(tmp_path / "l.pdf", "abc", password="pw")
    refused = command("inspect", path)
    assert refused.status == 2
    assert "l.pdf" in refused.err and "--password" in refused.err
    opened = command("inspect", path, "--password", "pw", "--pages", "3", "--json")
    assert json.loads(opened.out)["pages"] == [{"page": 3, "width": 612, "height": 792}]


def test_a_phone_video_lists_upright_frames(command, tmp_path):
    path = write_video(tmp_path / "v.mov", "ab", rotation=90)
    report = json.loads(command("inspect", path, "--json").out)
    assert report["kind"] == "video"
    assert {(page["width"], page["height"]) for page in report["pages"]} == {(640, 480)}


@pytest.mark.parametrize("length", [0, 5, 3000])
def test_a_broken_file_is_one_line_with_its_name(command, tmp_path, length):
    path = tmp_path / "bad.jpg"
    text_picture("42").save(path)
    path.write_bytes(path.read_bytes()[:length])
    result = command("inspect", path, "--json")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "bad.jpg" in result.err


def test_the_input_is_never_overwritten(command, tmp_path):
    text_picture("1").save(tmp_path / "1.png")
    before = (tmp_path / "1.png").read_bytes()
    assert command("inspect", tmp_path / "1.png", "--out", tmp_path).status == 2
    assert (tmp_path / "1.png").read_bytes() == before
