import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from vlm_demo.backends.local.conversions import Conversions
from vlm_demo.backends.progress import Abandoned, Progress

WEIGHTS = bytes(range(256)) * 4000


@pytest.fixture
def reports():
    return []


@pytest.fixture
def kept(tmp_path, reports):
    return Conversions(tmp_path / "converted" / "model", "1", Progress("tiny", reports.append))


def converts(kept):
    """Whether it had to, to give the weights."""
    written = []

    def write(folder):
        with (folder / "weights").open("wb") as file:
            written.extend(map(file.write, kept.counted([WEIGHTS[:9], WEIGHTS[9:]], "layers")))

    assert kept.load("part", write, lambda folder: (folder / "weights").read_bytes()) == WEIGHTS
    return bool(written)


def test_it_is_done_once_for_each_version_with_progress(kept, reports):
    with ThreadPoolExecutor() as threads:
        assert sum(threads.map(converts, [kept] * 4)) == 1
    assert reports[-1] == "Converting tiny's layers to 8 bits, this once: 50%"
    assert converts(newer := replace(kept, version="2")) and not converts(newer)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("weights", WEIGHTS[:-1]),
        ("weights", WEIGHTS[:500_000] + b"x" + WEIGHTS[500_001:]),
        ("weights", None),
        ("seal", None),
        ("seal", b"\xff"),
    ],
    ids=["cut short", "one byte", "gone", "killed before the end", "unreadable seal"],
)
def test_a_damaged_copy_is_made_again(kept, name, content):
    converts(kept)
    path = kept.folder / "part" / name
    path.write_bytes(content) if content else path.unlink()
    assert converts(kept) and not converts(kept)


def test_stop_leaves_nothing_half_written(kept, reports):
    with pytest.raises(Abandoned):
        converts(replace(kept, progress=Progress("tiny", reports.append, lambda: not reports)))
    assert not list(kept.folder.iterdir()) and converts(kept)


def test_it_may_be_deleted_while_its_lock_is_awaited_but_not_while_it_is_written(kept):
    def delete():
        kept.delete()
        return True

    converts(kept)
    assert converts(replace(kept, progress=replace(kept.progress, wanted=delete)))


def test_the_models_unused_for_longest_make_room(kept):
    models = [replace(kept, folder=kept.folder.with_name(str(n))) for n in range(8)]
    for age, model in enumerate(models):
        converts(model)
        os.utime(model.folder, (age, age))
    assert not converts(models[0]) and converts(kept)
    assert [model.folder.exists() for model in models] == [True, False] + [True] * 6
