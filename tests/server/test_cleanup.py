import os
import time
from types import SimpleNamespace

import gradio as gr

from tests.support.files import text_picture
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.server.cleanup import Cleanup
from vlm_demo.ui.saved_work import SavedWork, Saving
from vlm_demo.ui.visitor import Sessions


def left_after_tidying(folder, hours_by_name, **limits):
    for name, hours in hours_by_name.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(100_000))
        os.utime(folder / name, (time.time() - hours * 3600,) * 2)
    with Runtime(load_settings(data_dir=folder, limits=Limits(**limits)), keep_copies=True) as run:
        Cleanup(run).tidy()
    return [name for name in hours_by_name if (folder / name).exists()]


def test_old_files_go_but_only_the_servers_own(tmp_path):
    ours = ["uploads/received/a/b/c.png", "uploads/previews/a/b/c.jpg", f"uploads/{'a' * 64}/c.png"]
    ours += [f"files/{'a' * 64}", f"index/{'a' * 64}.json"]
    others = ["history/kept/file", "files/notes.txt", "uploads/holiday/beach.png"]
    ages = {**dict.fromkeys(ours + others, 25), "uploads/received/a/b/new.png": 23}
    assert left_after_tidying(tmp_path, ages) == [*others, "uploads/received/a/b/new.png"]


def test_the_text_read_from_a_saved_file_lasts_as_long_as_the_file(tmp_path):
    kept, other = indexes = [tmp_path / "index" / f"{letter * 64}-x.json" for letter in "ab"]
    kept.parent.mkdir()
    for index in indexes:
        index.write_text("{}")
        os.utime(index, (0, 0))
    (tmp_path / "scan").write_text("A scan")
    with Runtime(load_settings(data_dir=tmp_path), keep_copies=True) as runtime:
        Saving(runtime).history.save("ada", "chat", "", {}, {"a" * 64: tmp_path / "scan"})
        Cleanup(runtime).tidy()
    assert kept.exists() and not other.exists()


def test_over_the_limit_the_least_recently_used_go_whatever_their_folder(tmp_path):
    ages = {
        f"files/{'a' * 64}": 1,
        "uploads/previews/a/b/c.jpg": 2,
        f"index/{'a' * 64}.json": 3,
        "uploads/received/a/b/c.png": 4,
        f"files/{'b' * 64}": 5,
    }
    assert left_after_tidying(tmp_path, ages, disk_mb=0.25) == list(ages)[:2]


def test_what_open_work_uses_outlasts_its_age_and_the_limit(tmp_path):
    uploads = [tmp_path / f"uploads/received/a/b/{name}.png" for name in ("sent", "boxed", "idle")]
    uploads[0].parent.mkdir(parents=True)
    for upload in uploads:
        text_picture(upload.stem).save(upload)
    settings = load_settings(data_dir=tmp_path, limits=Limits(disk_mb=0.001))
    with Runtime(settings, keep_copies=True) as runtime:
        request = SimpleNamespace(username="ada", session_hash="page", cookies={})
        with gr.Blocks() as page:
            sessions = Sessions(page, lambda: SavedWork(runtime, "chat"))
        session, cleanup = sessions.get(request), Cleanup(runtime)
        session.tray.take([str(uploads[0])])
        session.tray.sync([str(uploads[1])])
        files = [*uploads, *runtime.files.store.copies()]
        for path in files:
            os.utime(path, (0, 0))
        cleanup.tidy()
        assert [path.exists() for path in files] == [False, True, False, True, True]
        assert not cleanup.has_room_for(1)
        session.expires = 0
        cleanup.tidy()
        assert not any(path.exists() for path in files) and cleanup.has_room_for(1)
