import os
import time

from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.ui.tidying import Tidier


def left_after_tidying(folder, hours_by_name, **limits):
    for name, hours in hours_by_name.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(100_000))
        os.utime(folder / name, (time.time() - hours * 3600,) * 2)
    with Runtime(load_settings(data_dir=folder, limits=Limits(**limits)), keep_copies=True) as run:
        Tidier(run).tidy()
    return [name for name in hours_by_name if (folder / name).exists()]


def test_old_files_go_but_only_the_servers_own(tmp_path):
    ours = ["uploads/received/a/b/c.png", "uploads/previews/a/b/c.jpg", f"uploads/{'a' * 64}/c.png"]
    ours += [f"files/{'a' * 64}", f"index/{'a' * 64}.json"]
    others = ["history/kept/file", "files/notes.txt", "uploads/holiday/beach.png"]
    ages = {**dict.fromkeys(ours + others, 25), "uploads/received/a/b/new.png": 23}
    assert left_after_tidying(tmp_path, ages) == [*others, "uploads/received/a/b/new.png"]


def test_over_the_limit_the_least_recently_used_go_whatever_their_folder(tmp_path):
    ages = {
        f"files/{'a' * 64}": 1,
        "uploads/previews/a/b/c.jpg": 2,
        f"index/{'a' * 64}.json": 3,
        "uploads/received/a/b/c.png": 4,
        f"files/{'b' * 64}": 5,
    }
    assert left_after_tidying(tmp_path, ages, disk_mb=0.25) == list(ages)[:2]
