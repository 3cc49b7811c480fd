import errno
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import text_picture
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.media.disk import FileStore


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data" / "files"


@pytest.fixture
def upload(tmp_path):
    text_picture("7").save(tmp_path / "upload.png")
    return tmp_path / "upload.png"


def make_old(path):
    os.utime(path, (time.time() - 7200,) * 2)


def test_a_private_copy_outlives_the_upload(folder, upload):
    contents = upload.read_bytes()
    digest = FileStore(folder).add(upload, "a.png")
    upload.unlink()
    path = FileStore(folder).path(digest, "a.png")
    assert digest == hashlib.sha256(contents).hexdigest()
    assert path.read_bytes() == contents
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)


def test_the_same_file_added_at_once_is_kept_once(folder, upload):
    store = FileStore(folder)
    with ThreadPoolExecutor(4) as threads:
        digests = set(threads.map(lambda _: store.add(upload, "a.png"), range(8)))
    assert {path.name for path in folder.iterdir()} == digests
    assert len(digests) == 1


def test_without_a_folder_the_original_is_used_and_never_pruned(upload):
    store = FileStore(None)
    digest = store.add(upload, "a.png")
    store.prune(0)
    assert store.path(digest, "a.png") == upload
    upload.unlink()
    with pytest.raises(InputError, match=r"a\.png is no longer available"):
        store.path(digest, "a.png")


def test_pruning_spares_what_was_used_and_what_is_not_ours(folder, upload):
    store = FileStore(folder)
    used = store.add(upload, "used.png")
    upload.write_bytes(b"other")
    unused = store.add(upload, "unused.png")
    (folder / "notes.txt").touch()
    (folder / ".partial-left-by-a-crash").touch()
    for path in folder.iterdir():
        make_old(path)
    store.path(used, "used.png")
    store.prune(60)
    assert {path.name for path in folder.iterdir()} == {used, "notes.txt"}
    with pytest.raises(InputError, match=r"unused\.png is no longer available"):
        store.path(unused, "unused.png")


def test_using_a_file_keeps_it_in_the_readers_cache(folder, upload, reader):
    store = FileStore(folder)
    digest = store.add(upload, "a.png")
    first = reader.open(store.path(digest, "a.png"), "a.png")
    store.add(upload, "a.png")
    assert reader.open(store.path(digest, "a.png"), "a.png") is first


def test_a_path_is_not_a_digest(folder, upload):
    store = FileStore(folder)
    store.add(upload, "a.png")
    with pytest.raises(InputError, match="no longer available"):
        store.path("../../upload.png", "a.png")


def test_a_full_disk_is_named_and_leaves_nothing_behind(folder, upload, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(VlmDemoError, match=r"a\.png .* the disk is full"):
        FileStore(folder).add(upload, "a.png")
    assert list(folder.iterdir()) == []


def test_a_missing_file_is_bad_input(folder, tmp_path):
    with pytest.raises(InputError, match=r"a\.png does not exist"):
        FileStore(folder).add(tmp_path / "nothing", "a.png")
