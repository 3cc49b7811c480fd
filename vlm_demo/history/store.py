"""Saved entries, with their files and labels. Whatever reads or changes one names its owner."""

import json
import logging
import os
import secrets
import shutil
import sqlite3
import textwrap
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.history.database import Database, HistoryError
from vlm_demo.history.migrations import read_body
from vlm_demo.media.disk import size_of

TITLE_CHARS = 120
_ENTRIES = "SELECT id, kind, title, updated, revision FROM conversations WHERE owner = ?"
_USED = """
SELECT count(*), (total(bytes + more_bytes) + (SELECT total(bytes) FROM (
    SELECT DISTINCT digest, files.bytes FROM files JOIN conversations ON id = conversation WHERE {0}
))) / 1e6 FROM conversations WHERE {0}
"""
_OF_DATASET = " AND CASE WHEN json_valid(body) THEN json_extract(body, '$.dataset') END = ?"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    id: str
    kind: str  # the tab that it belongs on, or "dataset" or "fields"
    title: str
    updated: float
    revision: int  # counts the saves, so that one from a stale copy is noticed


class GoneError(InputError):
    """Also for another owner's entry, whose existence is nobody else's business."""

    def __init__(self) -> None:
        super().__init__("That work is no longer here.")


class DamagedError(InputError):
    def __init__(self, entry: Entry) -> None:
        super().__init__(f"“{entry.title}” is damaged and cannot be opened.")


class History:
    def __init__(self, folder: Path, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        self._files, self._results = folder / "files", folder / "results"
        self._database = Database(folder / "history.sqlite3", before_creating=self._set_files_aside)
        self._release(path.name for path in self._files.glob("*"))  # what a crash left
        for orphan in {path.name for path in self._results.glob("*")} - self.owners().keys():
            shutil.rmtree(self.folder(orphan), ignore_errors=True)

    def entries(self, owner: str, dataset: str = "") -> list[Entry]:
        """All of them, or the runs of one dataset. The most recently changed first."""
        query, given = (
            (_ENTRIES + _OF_DATASET, [owner, dataset]) if dataset else (_ENTRIES, [owner])
        )
        with self._database.transaction() as connection:
            rows = connection.execute(f"{query} ORDER BY updated DESC", given)
            return [Entry(*row) for row in rows]

    def owners(self) -> dict[str, str]:
        """By entry, for the server's own housekeeping."""
        with self._database.transaction() as connection:
            return dict(connection.execute("SELECT id, owner FROM conversations"))

    def find(self, owner: str, entry_id: str) -> Entry | None:
        with self._database.transaction() as connection:
            return _find(connection, owner, entry_id)

    def folder(self, entry_id: str) -> Path:
        """For results that grow row by row. It goes with its entry."""
        return self._results / entry_id

    def path(self, digest: str) -> Path:
        """Only for a digest that the owner's own entry names."""
        return self._files / digest

    def load(self, owner: str, entry_id: str) -> tuple[Entry, dict[str, Any]]:
        with self._database.transaction() as connection:
            entry = _require(connection, owner, entry_id)
            try:
                return entry, read_body(connection, entry_id)
            except ValueError as error:
                raise DamagedError(entry) from error

    def file(self, owner: str, entry_id: str, digest: str) -> Path | None:
        with self._database.transaction() as connection:
            _require(connection, owner, entry_id)
            return self._files / digest if digest in _sizes(connection, entry_id) else None

    def save(
        self,
        owner: str,
        kind: str,
        title: str,
        body: Mapping[str, Any],
        files: Mapping[str, Path | None],
        over: Entry | None = None,
        under: str = "",
    ) -> Entry:
        """Replace `over`, unless it has changed since it was read: then this becomes a copy.

        Or make or replace the entry `under` an id that the server has chosen; its title stays.
        `files` says by digest where each lies now, which matters only if it is not kept yet.
        """
        text = json.dumps(body, separators=(",", ":"), allow_nan=False)
        before: dict[str, int] = {}
        with self._database.lock:
            try:
                with self._database.transaction() as connection:
                    stored = _find(connection, owner, over.id if over else under)
                    entry = _successor(stored, over or stored, kind, title)
                    entry = replace(entry, id=under or entry.id)
                    before, sizes = _sizes(connection, entry.id), self._measure(files)
                    if _write(connection, owner, entry, text, sizes) or sizes.keys() - before:
                        self._check_quota(connection, owner, is_new=entry.revision == 1)
                    for digest in sizes:
                        self._keep(digest, files[digest])
            finally:
                with suppress(HistoryError):
                    self._release(before.keys() ^ files.keys())
        return entry

    def count_results(self, owner: str, entry_id: str) -> None:
        """Note what its folder holds by now, and then raise if that is past a limit."""
        with self._database.transaction() as connection:
            _require(connection, owner, entry_id)
            _touch(connection, entry_id, sum(map(size_of, self.folder(entry_id).glob("*"))))
        with self._database.transaction() as connection:
            self._check_quota(connection, owner, is_new=False)

    def labels(self, owner: str, entry_id: str) -> dict[str, dict[str, Any]]:
        """By item, then by field. A dataset that is not there has none."""
        labels: dict[str, dict[str, Any]] = {}
        query = (
            "SELECT item, field, value FROM labels JOIN conversations ON id = dataset"
            " WHERE owner = ? AND id = ?"
        )
        with self._database.transaction() as connection:
            for item, field, value in connection.execute(query, (owner, entry_id)):
                labels.setdefault(item, {})[field] = json.loads(value)
        return labels

    def add_labels(
        self, owner: str, entry_id: str, labels: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """All or none. Each replaces the one of its item and field."""
        rows = [
            (entry_id, item, field, json.dumps(value))
            for item, own in labels.items()
            for field, value in own.items()
        ]
        with self._database.transaction() as connection:
            _require(connection, owner, entry_id)
            connection.executemany("REPLACE INTO labels VALUES (?, ?, ?, ?)", rows)
            _count_labels(connection, entry_id)
            self._check_quota(connection, owner, is_new=False)

    def remove_label(self, owner: str, entry_id: str, item: str, field: str) -> None:
        query = "DELETE FROM labels WHERE (dataset, item, field) = (?, ?, ?)"
        with self._database.transaction() as connection:
            if _find(connection, owner, entry_id):
                connection.execute(query, (entry_id, item, field))
                _count_labels(connection, entry_id)

    def rename(self, owner: str, entry_id: str, title: str) -> None:
        title = checked_name(title)
        with self._database.transaction() as connection:
            _require(connection, owner, entry_id)
            query = "UPDATE conversations SET title = ? WHERE id = ?"
            connection.execute(query, (title, entry_id))

    def delete_files(self, owner: str, entry_id: str) -> dict[str, int]:
        """Unlike `delete`, this needs no free space, so on a full disk it can make some.

        Returns the sizes, by digest, of those of its files that its owner has no other use for.
        """
        users = (
            "SELECT owner FROM files JOIN conversations ON id = conversation"
            " WHERE digest = ? AND id != ?"
        )
        with self._database.transaction() as connection:
            _require(connection, owner, entry_id)
            shutil.rmtree(self.folder(entry_id), ignore_errors=True)
            sizes = _sizes(connection, entry_id)
            others = {d: connection.execute(users, (d, entry_id)).fetchall() for d in sizes}
            for digest in sizes:
                if not others[digest]:
                    (self._files / digest).unlink(missing_ok=True)
        return {digest: size for digest, size in sizes.items() if (owner,) not in others[digest]}

    def delete(self, owner: str, entry_id: str) -> None:
        with self._database.lock:
            self.delete_files(owner, entry_id)
            with self._database.transaction() as connection:
                connection.execute("DELETE FROM conversations WHERE id = ?", (entry_id,))

    def holds(self, digest: str) -> bool:
        return (self._files / digest).exists()

    def _check_quota(self, connection: sqlite3.Connection, owner: str, is_new: bool) -> None:
        """Raise if what the open transaction has added does not fit."""
        limits, advice = self._limits, "delete some under Saved work."
        count, own_mb = connection.execute(
            _USED.format("owner = :owner"), {"owner": owner}
        ).fetchone()
        _, total_mb = connection.execute(_USED.format("true")).fetchone()
        if is_new and count > (most := limits.saved_conversations):
            raise HistoryError(f"You are at the limit of {most:,} saved entries: {advice}")
        if own_mb > (mb := limits.saved_mb):
            raise HistoryError(f"Your saved work would pass the limit of {mb:,g} MB: {advice}")
        if total_mb > limits.saved_total_mb:
            raise HistoryError(
                f"This server's {limits.saved_total_mb:,g} MB for saved work are used up:"
                " delete some of yours, or tell its operator."
            )

    def _set_files_aside(self) -> None:
        """Their database may only be away for repair, and a new one would have them deleted."""
        for folder in (self._files, self._results):
            if any(folder.glob("*")):
                aside = folder.rename(f"{folder}-until-{time.strftime('%Y%m%d-%H%M%S')}")
                _log.warning("The saved work is missing. Its %s are in %s.", folder.name, aside)

    def _measure(self, files: Mapping[str, Path | None]) -> dict[str, int]:
        """A file that is already lost must not keep the text from being saved."""
        paths = {d: self._files / d if self.holds(d) else path for d, path in files.items()}
        return {digest: size_of(path) for digest, path in paths.items() if path and path.exists()}

    def _keep(self, digest: str, source: Path | None) -> None:
        if source is None or self.holds(digest):
            return
        self._files.mkdir(mode=0o700, exist_ok=True)
        try:
            os.link(source, self._files / digest)
        except OSError:  # another disk, or one without hard links
            partial = self._files / "partial"
            try:
                with source.open("rb") as original, partial.open("wb") as copy:
                    shutil.copyfileobj(original, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
                partial.replace(self._files / digest)
            finally:
                partial.unlink(missing_ok=True)

    def _release(self, digests: Iterable[str]) -> None:
        """Delete those of these files that no entry has."""
        with self._database.transaction() as connection:
            for digest in digests:
                users = connection.execute("SELECT 1 FROM files WHERE digest = ?", (digest,))
                if not users.fetchone():
                    with suppress(OSError):
                        (self._files / digest).unlink()


def _find(connection: sqlite3.Connection, owner: str, entry_id: str) -> Entry | None:
    if not entry_id.isalnum():
        return None
    row = connection.execute(f"{_ENTRIES} AND id = ?", (owner, entry_id)).fetchone()
    return Entry(*row) if row else None


def _require(connection: sqlite3.Connection, owner: str, entry_id: str) -> Entry:
    if entry := _find(connection, owner, entry_id):
        return entry
    raise GoneError


def _sizes(connection: sqlite3.Connection, entry_id: str) -> dict[str, int]:
    query = "SELECT digest, bytes FROM files WHERE conversation = ?"
    return dict(connection.execute(query, (entry_id,)))


def _successor(stored: Entry | None, over: Entry | None, kind: str, title: str) -> Entry:
    if stored and over and stored.revision == over.revision:
        return replace(stored, updated=time.time(), revision=stored.revision + 1)
    title = f"{title_from(stored.title)} (copy)" if stored else title_from(title)
    return Entry(secrets.token_hex(16), kind, title, time.time(), 1)


def _write(
    connection: sqlite3.Connection, owner: str, entry: Entry, text: str, sizes: Mapping[str, int]
) -> bool:
    """Returns whether the text has grown."""
    old = connection.execute("SELECT bytes FROM conversations WHERE id = ?", (entry.id,)).fetchone()
    connection.execute("DELETE FROM files WHERE conversation = ?", (entry.id,))
    connection.execute(
        "INSERT INTO conversations (id, kind, title, updated, revision, owner, bytes, body)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET"
        " (updated, revision, bytes, body)"
        " = (excluded.updated, excluded.revision, excluded.bytes, excluded.body)",
        (*astuple(entry), owner, len(text), text),
    )
    rows = [(entry.id, digest, size) for digest, size in sizes.items()]
    connection.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)
    return not old or len(text) > old[0]


def _touch(connection: sqlite3.Connection, entry_id: str, more_bytes: float) -> None:
    update = "UPDATE conversations SET more_bytes = ?, updated = ? WHERE id = ?"
    connection.execute(update, (more_bytes, time.time(), entry_id))


def _count_labels(connection: sqlite3.Connection, entry_id: str) -> None:
    query = "SELECT total(length(item || field || value)) FROM labels WHERE dataset = ?"
    _touch(connection, entry_id, *connection.execute(query, (entry_id,)).fetchone())


def checked_name(name: str) -> str:
    if not name.strip():
        raise InputError("The name is empty.")
    if len(name) > TITLE_CHARS:
        raise InputError(f"A name can have up to {TITLE_CHARS} characters.")
    return _tidy(name)


def title_from(question: str) -> str:
    first, *rest = textwrap.wrap(_tidy(question[:1000]), 80) or ["Untitled"]
    return f"{first}…" if rest else first


def _tidy(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().replace("\0", " ").split())
