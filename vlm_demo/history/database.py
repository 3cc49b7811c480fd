"""The SQLite file: its schema, and the checks that come before anything is written to it."""

import errno
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.history.migrations import VERSION, migrate
from vlm_demo.media.disk import cause_of

_APPLICATION = b"VLMD"
_MAGIC = b"SQLite format 3\0"
# As it was at version 2. A new database gets the rest as an old one does, by migration.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {int.from_bytes(_APPLICATION)};
PRAGMA user_version = 2;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    kind TEXT NOT NULL,
    title TEXT NOT NULL,
    updated REAL NOT NULL,
    revision INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX conversations_by_owner ON conversations (owner, updated);
CREATE TABLE files (
    conversation TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
    digest TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    PRIMARY KEY (conversation, digest)
);
CREATE INDEX files_by_digest ON files (digest);
"""


class HistoryError(VlmDemoError):
    """Saved work cannot be read or written. The message names no path, so a visitor may see it."""


_DAMAGED = "The file of saved work is damaged, and has been left as it is."


class Database:
    def __init__(self, path: Path, before_creating: Callable[[], None]) -> None:
        self._path = path
        self.lock = threading.RLock()  # for whoever changes rows and files together
        with explained():
            if not (path.exists() and path.stat().st_size):
                before_creating()
                _create(path)
            _check_header(path)
        with self.transaction() as connection:
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise HistoryError(_DAMAGED)
            migrate(connection)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of it is on disk when the block ends, or none of it."""
        address = f"{self._path.resolve().as_uri()}?mode=rw"
        with (
            self.lock,
            explained(),
            closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection,
        ):
            # With a rollback journal, unlike a write-ahead log, no old text outlives a commit.
            for pragma in ("secure_delete = ON", "foreign_keys = ON", "synchronous = EXTRA"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")


def _create(path: Path) -> None:
    """Under another name first, so that a crash cannot leave half a schema."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    partial.touch(mode=0o600)
    with closing(sqlite3.connect(partial)) as connection:
        connection.executescript(_SCHEMA)
    partial.replace(path)


def _check_header(path: Path) -> None:
    """Read as plain bytes: merely opening the file in SQLite can change it, or add a log."""
    with path.open("rb") as file:
        header = file.read(100)
    version = int.from_bytes(header[60:64])
    if not header.startswith(_MAGIC) or not version:
        raise HistoryError(_DAMAGED)
    # We keep no write-ahead log, and a newer schema may so far be in that log alone.
    if version > VERSION or Path(f"{path}-wal").exists():
        raise HistoryError(
            "The saved work was written by a newer version of vlm-demo, and has been"
            " left as it is. Upgrade vlm-demo to use it."
        )
    if header[68:72] != _APPLICATION:
        raise HistoryError(_DAMAGED)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise HistoryError(_DAMAGED) from error
        no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if no_room or code == sqlite3.SQLITE_FULL:
            raise HistoryError("The server's disk is full.") from error
        raise HistoryError(f"The data folder cannot be used ({cause_of(error)}).") from error
