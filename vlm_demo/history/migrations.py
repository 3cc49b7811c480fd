"""Brings the database of saved work up to date, as docs/saved.md describes them.

A step reads and writes plain JSON, so that no later change to a class can alter it.
"""

import json
import sqlite3
from contextlib import suppress
from typing import Any

Json = dict[str, Any]


def _to_tree(kind: str, body: Json) -> Json:
    """Version 1 kept a list of turns, or of Reason's runs."""
    turns, files = _runs(body) if kind == "reason" else _exchanges(body)
    return {"turns": turns, "leaf": len(turns) - 1, "files": files}


def _exchanges(body: Json) -> tuple[list[Json], list[Json]]:
    """When a file was removed was not kept: it counts as gone after the last turn that saw it."""
    turns, in_use, asked, last_seen = [], [], [], {}
    for depth, old in enumerate(body["turns"]):
        asked += _sent(old["question"]["files"], old["files"], depth)
        in_use += _sent(old["files"], old["files"], depth)
        sides = []
        for side in old.get("sides", [old]):
            reply = _with_seen(side["reply"], side["seen"], side.get("higher_detail"))
            sides.append({"settings": side["settings"], "reply": reply})
            for picture in side["seen"]["pictures"] if side["seen"] else ():
                last_seen[picture["sha256"]] = depth
        turn = {"parent": depth - 1 if depth else None, "question": old["question"]["text"]}
        turns.append(turn | {"files": [], "sides": sides, "in_turn": old.get("in_turn", False)})
    kept = {(file["sha256"], file["depth"]) for file in in_use}
    for file in asked:
        digest, first = file["sha256"], file["depth"]
        last = len(turns) if (digest, first) in kept else max(first, last_seen.get(digest, 0))
        for turn in turns[first : last + 1]:
            turn["files"].append(file)
    return turns, in_use


def _runs(body: Json) -> tuple[list[Json], list[Json]]:
    """Only the newest settings were kept, and what each column saw last."""
    turns, seen = [], dict(body["seen"])
    for old in reversed(body["versions"]):
        written = [chain for chain in old["chains"] if chain["reply"]]
        chain_saw = seen.pop("chain", None) if written else None
        for chain in written:
            chain["reply"] = _with_seen(chain["reply"], chain_saw)
        summary = old["summary"] and _with_seen(old["summary"], seen.pop("summary", None))
        direct = _with_seen(old["direct"], seen.pop("direct", None))
        turns.append(
            {
                "parent": None,
                "question": old["question"]["text"],
                "files": _sent(old["question"]["files"], body["files"], 0),
                "sides": [{"settings": body["settings"], "reply": direct}],
                "in_turn": False,
                "run": {"origin": old["origin"], "chains": old["chains"], "summary": summary},
            }
        )
    return turns[::-1], _sent(body["files"], body["files"], 0)


def _sent(files: list[Json], in_use: list[Json], depth: int) -> list[Json]:
    examples = {file["sha256"] for file in in_use if file.get("example")}
    return [file | {"depth": depth, "example": file["sha256"] in examples} for file in files]


def _with_seen(reply: Json, seen: Json | None, higher_detail: str | None = None) -> Json:
    return reply | {"seen": seen and seen | {"higher_detail": higher_detail}}


def _to_trees(connection: sqlite3.Connection) -> None:
    for entry_id, kind in connection.execute("SELECT id, kind FROM conversations").fetchall():
        # A damaged body stays as it is, and is reported to whoever opens it.
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            body = _to_tree(kind, read_body(connection, entry_id))
            text = json.dumps(body, separators=(",", ":"))
            update = "UPDATE conversations SET body = ?, bytes = ? WHERE id = ?"
            connection.execute(update, (text, len(text), entry_id))


def _add_labels(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE conversations ADD more_bytes INTEGER NOT NULL DEFAULT 0")
    connection.execute(
        """CREATE TABLE labels (
            dataset TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
            item TEXT NOT NULL,
            field TEXT NOT NULL,
            value TEXT NOT NULL,
            PRIMARY KEY (dataset, item, field)
        )"""
    )


_STEPS = [_to_trees, _add_labels]  # the first leads from version 1 to 2
VERSION = len(_STEPS) + 1


def read_body(connection: sqlite3.Connection, entry_id: str) -> Json:
    """Fetched as bytes, or one that is not UTF-8 would count as a failure of the whole database."""
    query = "SELECT CAST(body AS BLOB) FROM conversations WHERE id = ?"
    return json.loads(connection.execute(query, (entry_id,)).fetchone()[0])


def migrate(connection: sqlite3.Connection) -> None:
    """Call it inside a transaction, so that a crash or a full disk leaves the old version whole."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    for reached, step in enumerate(_STEPS[version - 1 :], version + 1):
        step(connection)
        connection.execute(f"PRAGMA user_version = {reached}")
