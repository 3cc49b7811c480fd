import json
import os
import threading
from types import SimpleNamespace

import pytest

from tests.support.files import write_pdf
from tests.support.scans import ScriptedOcr, write_mixed_pdf
from tests.support.search import ranked
from vlm_demo.core.errors import InputError
from vlm_demo.documents.documents import Documents, IndexCache
from vlm_demo.documents.page_text import PageText
from vlm_demo.media.file import Survey


@pytest.fixture
def ocr(monkeypatch):
    return ScriptedOcr(monkeypatch)


@pytest.fixture
def mixed(user_files, tmp_path):
    path = write_mixed_pdf(tmp_path / "a.pdf", [None, None, "Apples", None])
    attachment = user_files.attach(path, "a.pdf")
    return user_files.open(attachment, {}).media, attachment.digest


def indexed(folder, file):
    documents = Documents(IndexCache(folder))
    indexing = documents.index(*file)
    assert indexing.wait(30)
    return documents, indexing


def test_text_is_searchable_before_ocr_and_after_cancelling(ocr, mixed):
    documents = Documents()
    ocr.may_read.clear()
    indexing = documents.index(*mixed)
    assert ocr.started.wait(30)
    assert (indexing.status, indexing.finished) == ("Indexing scanned page 1 of 3", False)
    indexing.cancel()
    assert (indexing.status, indexing.finished) == ("Indexed 1 of 4 pages", True)
    assert ranked(documents.contents(*mixed).page_index(), "apples").pages == (3,)
    ocr.may_read.set()
    assert documents.index(*mixed, insist=False).wait(30)
    assert ocr.calls == 1
    assert documents.index(*mixed).wait(30)
    assert ocr.calls == 3
    assert ranked(documents.contents(*mixed).page_index(), "zeppelin").pages == (1, 2, 4)


def test_one_callers_cancel_leaves_the_others_work_running(ocr, mixed):
    documents = Documents()
    ocr.may_read.clear()
    first, second = documents.index(*mixed), documents.index(*mixed)
    first.cancel()
    ocr.may_read.set()
    assert second.wait(30)
    assert (second.status, ocr.calls) == ("Indexed 4 pages", 3)


def test_a_long_document_is_read_two_pages_at_a_time():
    together = threading.Barrier(2, timeout=30)

    def survey(page):
        together.wait()
        return Survey(f"Sheet {page}")

    indexing = Documents().index(SimpleNamespace(page_count=60, survey=survey), "digest")
    assert indexing.wait(60)
    assert indexing.status == "Indexed 60 pages"
    assert ranked(indexing.contents.page_index(), "Where is 37?").pages == (37,)


def test_indexing_passes_over_a_bad_page_and_gives_up_after_several():
    def survey(page):
        if page == 2 or page > 4:
            raise InputError(f"Page {page} is damaged.")
        return Survey("Fine")

    indexing = Documents().index(SimpleNamespace(page_count=20, survey=survey), "digest")
    assert indexing.wait(30)
    assert indexing.status == "Indexed 3 of 20 pages. Page 9 is damaged"


def test_memory_keeps_the_documents_that_were_used_last():
    documents, huge = Documents(), SimpleNamespace(page_count=1)
    kept, dropped = (documents.contents(huge, digest) for digest in "ab")
    kept.pages[1] = dropped.pages[1] = PageText("x" * 8_000_000)
    for digest in "ac":
        documents.contents(huge, digest)
    assert documents.contents(huge, "a") is kept
    assert documents.contents(huge, "b") is not dropped


def test_a_second_start_reads_the_index_from_disk(ocr, mixed, tmp_path):
    indexed(tmp_path / "index", mixed)
    documents, _ = indexed(tmp_path / "index", mixed)
    assert ocr.calls == 3
    assert ranked(documents.contents(*mixed).page_index(), "zeppelin").pages == (1, 2, 4)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:40]),
        lambda path: path.write_text('{"format": 4, "pages": {"1": {"layer": 5}}}'),
        lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99})),
        lambda path: os.utime(path, (0, 0)),
    ],
    ids=["cut off", "wrong types", "newer", "expired"],
)
def test_an_unusable_cache_is_rebuilt(ocr, mixed, tmp_path, spoil):
    indexed(tmp_path / "index", mixed)
    (saved,) = (tmp_path / "index").iterdir()
    spoil(saved)
    assert indexed(tmp_path / "index", mixed)[1].status == "Indexed 4 pages"
    assert ocr.calls == 6


def test_pruning_deletes_only_indexes_that_have_gone_unused(ocr, mixed, tmp_path):
    documents, _ = indexed(tmp_path / "index", mixed)
    documents.prune(60)
    (saved,) = (tmp_path / "index").iterdir()
    os.utime(saved, (0, 0))
    documents.prune(60)
    assert not saved.exists()


def test_a_data_folder_that_cannot_be_written_costs_only_the_cache(ocr, mixed, tmp_path):
    assert indexed(tmp_path / "a.pdf" / "index", mixed)[1].status == "Indexed 4 pages"


def test_a_locked_pdfs_text_never_reaches_the_disk(user_files, tmp_path):
    locked = user_files.attach(write_pdf(tmp_path / "a.pdf", ["Secret"], password="pw"), "a", "pw")
    file = user_files.open(locked, {locked.digest: "pw"}).media, locked.digest
    documents, _ = indexed(tmp_path / "index", file)
    assert ranked(documents.contents(*file).page_index(), "secret").pages == (1,)
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("finished", [True, False])
def test_a_forgotten_file_leaves_no_text_in_memory_or_on_disk(ocr, mixed, tmp_path, finished):
    documents = Documents(IndexCache(tmp_path / "index"))
    if not finished:
        ocr.may_read.clear()
    indexing = documents.index(*mixed)
    assert indexing.wait(30) if finished else ocr.started.wait(30)
    documents.forget(mixed[1])
    ocr.may_read.set()
    assert indexing.wait(30)
    assert documents.cache.saved() == []
    assert documents.contents(*mixed).pages == {}
    documents.text(*mixed, 1)
    assert ocr.calls == 4  # three scanned pages, and one of them again
