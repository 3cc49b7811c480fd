import pytest

from tests.support.files import text_picture, write_pdf
from vlm_demo.core.errors import InputError


def test_a_cut_off_picture_is_refused_when_it_is_attached(user_files, tmp_path):
    path = tmp_path / "half.jpg"
    text_picture("42").save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"half\.jpg"):
        user_files.attach(path, path.name)


def test_a_page_range_applies_to_documents_and_spares_pictures(user_files, tmp_path):
    text_picture("1").save(tmp_path / "a.png")
    paths = [tmp_path / "a.png", write_pdf(tmp_path / "b.pdf", "xyz")]
    assert [a.pages for a in user_files.attach_all(paths, "2-3")] == [None, (2, 3)]
    with pytest.raises(InputError, match=r"a\.png"):
        user_files.attach_all(paths[:1], "2")


def test_files_of_one_name_are_told_apart(user_files, tmp_path):
    paths = [tmp_path / folder / "scan.png" for folder in ("may", "june")]
    for path in paths:
        path.parent.mkdir()
        text_picture(path.parent.name).save(path)
    assert [a.name for a in user_files.attach_all(paths)] == [str(path) for path in paths]


def test_too_many_files_are_refused_before_any_is_opened(user_files, tmp_path):
    with pytest.raises(InputError, match="33 files is over the limit of 32"):
        user_files.attach_all([tmp_path / "missing.png"] * 33)
