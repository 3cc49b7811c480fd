import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.history import migrations
from vlm_demo.history.database import HistoryError
from vlm_demo.history.store import History


def rows(folder, columns="*"):
    with closing(sqlite3.connect(folder / "history.sqlite3")) as connection:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        return version, connection.execute(f"SELECT {columns} FROM conversations").fetchall()


def values(form):
    """Each named value in some JSON, wherever it stands."""
    if isinstance(form, list):
        return {value for each in form for value in values(each)}
    if not isinstance(form, dict):
        return set()
    plain = {(name, json.dumps(each)) for name, each in form.items() if not values(each)}
    return plain | values(list(form.values()))


@pytest.fixture(params=["version-1", "version-1-revised"])
def folder(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "history")


def test_every_stored_value_is_carried_over_once(folder):
    _, entries = rows(folder, "id, owner, kind, title, updated, revision")
    _, before = rows(folder, "body")
    files = sorted((folder / "files").iterdir())
    History(folder)
    assert rows(folder, "id, owner, kind, title, updated, revision") == (3, entries)
    assert sorted((folder / "files").iterdir()) == files
    for (old,), (new,) in zip(before, rows(folder, "body")[1], strict=True):
        kept = values(json.loads(new))
        kept |= {("text", value) for name, value in kept if name == "question"}
        assert values(json.loads(old)) - kept <= {("files", "[]")}
    migrated = rows(folder)
    History(folder)
    assert rows(folder) == migrated


def test_a_disk_that_fills_half_way_leaves_the_old_version_whole(folder, monkeypatch):
    def dumps(*arguments, **options):
        if calls:
            raise OSError(28, "No space left on device")
        calls.append(arguments)
        return "{}"

    before, calls = rows(folder), []
    with monkeypatch.context() as patch:
        patch.setattr(migrations.json, "dumps", dumps)
        with pytest.raises(HistoryError, match="disk is full"):
            History(folder)
    assert calls and rows(folder) == before
    assert len(History(folder).entries("user:ada")) == 3


@pytest.mark.parametrize(
    "body",
    [b'{"tu', b'{"turns":"\xff"}', b'{"turns":[{"question":{"files":[]},"files":[0]}]}'],
    ids=["cut off", "not UTF-8", "another shape"],
)
def test_a_damaged_conversation_is_left_as_it_is_and_holds_up_no_other(folder, body):
    with closing(sqlite3.connect(folder / "history.sqlite3")) as connection, connection:
        damage = "UPDATE conversations SET body = CAST(? AS TEXT) WHERE kind = 'chat'"
        connection.execute(damage, (body,))
    History(folder)
    bodies = dict(rows(folder, "kind, CAST(body AS BLOB)")[1])
    assert bodies.pop("chat") == body
    assert all("leaf" in json.loads(each) for each in bodies.values())


@pytest.mark.parametrize("body", [b'{"tu', b'{"turns":"\xff"}'])
def test_a_body_that_is_not_json_is_reported_to_whoever_opens_it(folder, body):
    history = History(folder)
    with closing(sqlite3.connect(folder / "history.sqlite3")) as connection, connection:
        connection.execute("UPDATE conversations SET body = CAST(? AS TEXT)", (body,))
    with pytest.raises(InputError, match="is damaged and cannot be opened"):
        history.load("user:ada", history.entries("user:ada")[0].id)


@pytest.mark.parametrize("name", ["version-1", "version-2", "version-2-revised"])
def test_all_the_steps_are_one_transaction_and_lead_to_labels(name, tmp_path, monkeypatch):
    def fail(connection):
        steps[-1](connection)
        raise OSError(28, "No space left on device")

    folder = shutil.copytree(Path(__file__).parent / name, tmp_path / "history")
    before, steps = rows(folder), migrations._STEPS
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "_STEPS", [*steps[:-1], fail])
        with pytest.raises(HistoryError, match="disk is full"):
            History(folder)
    assert rows(folder) == before
    history = History(folder)
    assert name == "version-1" or [row[:-1] for row in rows(folder)[1]] == before[1]
    history.save("user:ada", "dataset", "Bills", {}, {}, under="bills")
    history.add_labels("user:ada", "bills", {"a.png": {"total": 12.5}})
    history.save("user:ada", "dataset", "Bills", {"more": True}, {}, under="bills")
    assert History(folder).labels("user:ada", "bills") == {"a.png": {"total": 12.5}}
    assert history.labels("user:bob", "bills") == {}
