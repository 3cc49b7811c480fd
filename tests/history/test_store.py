import errno
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import GoneError, History

DIGEST = "d" * 64


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def history(folder):
    return History(folder)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "upload").write_bytes(b"picture" * 100)
    return {DIGEST: tmp_path / "upload"}


def save(history, text, over=None, owner="ada", files=None):
    return history.save(owner, "chat", "A title", {"text": text}, files or {}, over)


def texts(history, owner="ada"):
    return [history.load(owner, entry.id)[1]["text"] for entry in history.entries(owner)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_owner_can_read_or_change_a_conversation(history, files):
    entry = save(history, "mine", files=files)
    attempts = [(history.load,), (history.delete,), (history.rename, "x"), (history.file, DIGEST)]
    for method, *rest in [*attempts, (history.delete_files,)]:
        with pytest.raises(GoneError):
            method("bob", entry.id, *rest)
    theirs = save(history, "theirs", over=entry, owner="bob")
    assert history.file("bob", theirs.id, DIGEST) is None
    assert (texts(history), texts(history, "bob")) == (["mine"], ["theirs"])


def test_a_stale_save_becomes_a_copy_and_a_rename_is_no_conflict(history):
    first = save(history, "one")
    history.rename("ada", first.id, " It's'); --\n\ud800 ")
    assert save(history, "two", over=first).id == first.id
    assert save(history, "other", over=first).title == "It's'); -- ? (copy)"
    assert texts(history) == ["other", "two"]
    for name in (" ", "x" * 121):
        with pytest.raises(InputError, match="name"):
            history.rename("ada", first.id, name)


@pytest.mark.parametrize("links", [True, False])
def test_a_file_lasts_as_long_as_any_conversation_has_it(history, files, links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Another disk")

    if not links:
        monkeypatch.setattr("os.link", refuse)
    first, second, third = (save(history, "", None, who, files) for who in ("ada", "ada", "bob"))
    files[DIGEST].unlink()
    for entry, freed in ((first, {}), (second, {DIGEST: 700})):
        assert history.delete_files("ada", entry.id) == freed
        history.delete("ada", entry.id)
    assert history.file("bob", third.id, DIGEST).read_bytes() == b"picture" * 100
    save(history, "", over=third, owner="bob")
    assert not history.holds(DIGEST)


def test_deleted_and_replaced_text_does_not_linger(history, folder):
    save(history, "kept")
    entry = save(history, "short secret", over=save(history, "long secret " * 5000))
    assert b"long secret" not in b"".join(contents(folder).values())
    history.delete("ada", entry.id)
    assert b"secret" not in b"".join(contents(folder).values())
    assert texts(history) == ["kept"]


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_newer_file_is_refused_untouched(history, folder, files, journal):
    save(history, "one", files=files)
    with closing(sqlite3.connect(folder / "history.sqlite3")) as newer:
        newer.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA user_version = 99;")
    before = contents(folder)
    with pytest.raises(HistoryError, match="newer version of vlm-demo"):
        History(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "spoil",
    [lambda _: b"not a database", lambda old: old[:5000], lambda old: old[:8192].ljust(len(old))],
)
def test_a_damaged_file_is_never_overwritten(history, folder, files, spoil):
    save(history, "one", files=files)
    path = folder / "history.sqlite3"
    path.write_bytes(spoil(path.read_bytes()))
    before = contents(folder)
    with pytest.raises(HistoryError, match="damaged"):
        History(folder)
    assert contents(folder) == before


def test_files_outlive_a_database_that_was_taken_away(history, folder, files, caplog):
    save(history, "one", files=files)
    (folder / "history.sqlite3").unlink()
    History(folder)
    assert texts(History(folder)) == []
    (kept,) = folder.glob(f"*/{DIGEST}")
    assert str(kept.parent) in caplog.text


def test_a_full_disk_loses_nothing_that_was_saved(history, files, monkeypatch):
    def without_room(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # no more than it has now
        return connection

    entry, connect = save(history, "finished"), sqlite3.connect
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", without_room)
        with pytest.raises(HistoryError, match="disk is full"):
            save(history, "more" * 9000, over=entry, files=files)
        assert texts(history) == ["finished"]
        assert not history.holds(DIGEST)
    assert save(history, "more" * 9000, over=entry).id == entry.id


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_leaves_the_last_one(history, folder, files):
    save(history, "finished")
    script = f"""
import os, pathlib
from vlm_demo.history.store import History
history, link = History(pathlib.Path({str(folder)!r})), os.link
os.link = lambda *paths: (link(*paths), os._exit(9))
files = {{{DIGEST!r}: pathlib.Path({str(files[DIGEST])!r})}}
history.save("ada", "chat", "", {{"text": "x" * 9_000_000}}, files, history.entries("ada")[0])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert set(contents(folder)) == {"history.sqlite3", "history.sqlite3-journal", DIGEST}
    assert texts(History(folder)) == ["finished"]
    assert set(contents(folder)) == {"history.sqlite3"}


@pytest.mark.parametrize(
    ("room", "second_owner", "message"),
    [
        (Limits(saved_conversations=1), "ada", "limit of 1 saved"),
        (Limits(saved_mb=0.001), "ada", "limit of 0.001 MB"),
        (Limits(saved_total_mb=0.001), "bob", "used up"),
    ],
)
def test_a_limit_refuses_the_new_and_keeps_the_old(folder, files, room, second_owner, message):
    history = History(folder, room)
    entry = save(history, "x" * 400)
    with pytest.raises(HistoryError, match=message):
        save(history, "", owner=second_owner, files=files)
    assert history.entries("ada") + history.entries("bob") == [entry]
    assert not history.holds(DIGEST)
    history.delete("ada", entry.id)
    save(history, "", owner=second_owner, files=files)
