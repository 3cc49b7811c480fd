import json
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.files import write_pdf
from tests.support.scans import ScriptedOcr, write_mixed_pdf
from tests.support.search import finished, ranked
from vlm_demo.core.errors import InputError
from vlm_demo.documents.documents import Documents, IndexCache
from vlm_demo.documents.ocr import engine
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.intent import Judge
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.media.file import Survey
from vlm_demo.prompt.page_search import PageSearch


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


@pytest.mark.parametrize("is_done", [True, False])
def test_a_forgotten_file_leaves_no_text_in_memory_or_on_disk(ocr, mixed, tmp_path, is_done):
    documents = Documents(IndexCache(tmp_path / "index"))
    if not is_done:
        ocr.may_read.clear()
    indexing = documents.index(*mixed)
    assert indexing.wait(30) if is_done else ocr.started.wait(30)
    documents.forget(mixed[1])
    ocr.may_read.set()
    assert indexing.wait(30)
    assert documents.cache.saved() == []
    assert documents.contents(*mixed).pages == {}
    documents.text(*mixed, 1)
    assert ocr.calls == 4  # three scanned pages, and one of them again


@pytest.fixture
def scan(user_files, tmp_path):
    path = write_mixed_pdf(tmp_path / "scan.pdf", ["Apples cost 3", *[None] * 6])
    return user_files.open(user_files.attach(path, "scan.pdf"), {})


def test_each_core_reads_a_scanned_page(ocr, scan, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(engine, "usable_cores", lambda: 3)
    together = threading.Barrier(3, timeout=30)

    def read_page(picture):
        together.wait()
        return ocr(picture)

    monkeypatch.setattr("vlm_demo.documents.ocr.read_page", read_page)
    indexing = Documents().index(scan.media, scan.key)
    assert indexing.wait(60)
    assert indexing.status == "Indexed 7 pages"


def test_ocr_gives_way_to_an_answer(ocr, mixed, monkeypatch):
    monkeypatch.setattr("vlm_demo.documents.contents._LONGEST_PAUSE_S", 60)
    calls = []

    def is_answering():
        calls.append(ocr.calls)
        return len(calls) < 3

    assert Documents(is_answering=is_answering).index(*mixed).wait(60)
    assert calls == [0, 0, 0, 1, 2]


def test_after_a_kill_ocr_goes_on_where_it_was(ocr, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_demo.documents.contents._SAVE_EVERY_S", 0)
    left = []

    def read_page(picture):
        left.extend(path.read_bytes() for path in tmp_path.glob("index/*.json"))
        return ocr(picture)

    monkeypatch.setattr("vlm_demo.documents.ocr.read_page", read_page)
    (saved,) = indexed(tmp_path / "index", mixed)[0].cache.saved()
    saved.write_bytes(left[-1])  # as it was while the third scan was being read
    documents = Documents(IndexCache(tmp_path / "index"))
    assert documents.contents(*mixed).progress() == "Indexing scanned page 3 of 3"
    assert documents.index(*mixed).wait(30)
    assert ocr.calls == 4


def test_a_question_waits_for_an_uploads_ocr_only_until_a_page_answers(ocr, scan, monkeypatch):
    monkeypatch.setattr("vlm_demo.prompt.page_search._PATIENCE_S", 0)
    documents = Documents()
    ocr.may_read.clear()
    upload, search = documents.index(scan.media, scan.key), PageSearch(documents, scan, 1)
    early = finished(search.find("What do apples cost?"))
    assert (early.pages, early.is_partial, upload.finished) == ((1,), True, False)
    assert "pages 2–7 of scan.pdf. OCR is still at work" in early.notes[0]
    steps = search.find("Zeppelin?")
    assert any("cancel indexing to ask anyway" in status.text for status in steps)
    ocr.may_read.set()
    assert finished(steps).pages != (1,)
    assert upload.wait(30)


class Bilingual:
    """An embedder that knows only that a zeppelin is a Luftschiff."""

    name, judge = "bilingual", Judge.of_words()

    def __init__(self):
        self.texts = []

    def vectors(self, texts):
        self.texts += texts
        return np.eye(2)[[int("zeppelin" in text or "Luftschiff" in text) for text in texts]]


def test_a_long_document_is_embedded_only_as_far_as_needed_and_only_once(tmp_path):
    texts = [*(f"Sheet {n}" for n in range(1, 100)), "A zeppelin"]
    media = SimpleNamespace(
        page_count=100, has_password=False, survey=lambda n: Survey(texts[n - 1])
    )
    file = SimpleNamespace(
        media=media, key="a", pages=range(1, 101), attachment=SimpleNamespace(name="a.pdf")
    )

    def search(question):
        embedder = Bilingual()
        matcher = Matcher(SimpleNamespace(model=embedder, start=list, load=list))
        documents = Documents(IndexCache(tmp_path), matcher)  # as after a restart
        found = finished(PageSearch(documents, file, 1).find(question))
        return found.pages, len(set(embedder.texts) & set(texts))

    assert search("Where is sheet 70?") == ((70,), 64)
    assert search("Wo ist das Luftschiff?") == ((100,), 36)
    assert search("Wo ist das Luftschiff?") == ((100,), 0)
