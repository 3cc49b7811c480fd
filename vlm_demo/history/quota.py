"""How much may be saved."""

import sqlite3

from vlm_demo.core.limits import Limits
from vlm_demo.history.database import HistoryError

_BYTES = """
SELECT (SELECT total(bytes) FROM conversations WHERE {0}) + (SELECT total(bytes) FROM (
    SELECT DISTINCT digest, files.bytes FROM files JOIN conversations ON id = conversation WHERE {0}
))
"""


def check_room(connection: sqlite3.Connection, limits: Limits, owner: str, is_new: bool) -> None:
    """Raise if what the open transaction has added does not fit."""

    def number(query: str, *values: str) -> float:
        return connection.execute(query, values).fetchone()[0]

    count = number("SELECT count(*) FROM conversations WHERE owner = ?", owner)
    if is_new and count > limits.saved_conversations:
        raise HistoryError(
            f"You are at the limit of {limits.saved_conversations:,} saved conversations:"
            " delete some under Saved work."
        )
    if number(_BYTES.format("owner = ?"), owner, owner) > limits.saved_mb * 1e6:
        raise HistoryError(
            f"Your saved work would pass the limit of {limits.saved_mb:,g} MB:"
            " delete some under Saved work."
        )
    if number(_BYTES.format("true")) > limits.saved_total_mb * 1e6:
        raise HistoryError(
            f"This server's {limits.saved_total_mb:,g} MB for saved work are used up:"
            " delete some of yours, or tell its operator."
        )
