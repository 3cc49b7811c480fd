import pytest

from tests.support.files import text_picture, write_pdf
from vlm_demo.tasks.files import pick_pages


@pytest.fixture
def picture(tmp_path, user_files):
    def make(name="chart.png", size=(640, 480)):
        text_picture(name, size).save(tmp_path / name)
        return user_files.attach(tmp_path / name, name)

    return make


@pytest.fixture
def pdf(tmp_path, user_files):
    def make(texts, name="report.pdf", pages=None, **options):
        write_pdf(tmp_path / name, texts, **options)
        attachment = user_files.attach(tmp_path / name, name, options.get("password"))
        return pick_pages(attachment, pages) if pages else attachment

    return make
