"""How much may be saved."""

import sqlite3

from pydantic import PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings

from vlm_demo.core.limits import Limits
from vlm_demo.history.database import HistoryError

_BYTES = """
SELECT (SELECT total(bytes) FROM conversations WHERE {0}) + (SELECT total(bytes) FROM (
    SELECT DISTINCT digest, files.bytes FROM files JOIN conversations ON id = conversation WHERE {0}
))
"""


class Room(BaseSettings):
    """Each field is also the environment variable `VLM_DEMO_LIMIT_<NAME>`."""

    model_config = Limits.model_config

    saved_conversations: PositiveInt = 1_000  # of one owner
    saved_mb: PositiveFloat = 2_000  # of one owner
    saved_total_mb: PositiveFloat = 20_000

    def check(self, connection: sqlite3.Connection, owner: str, is_new: bool) -> None:
        """Raise if what the open transaction has added does not fit."""

        def number(query: str, *values: str) -> float:
            return connection.execute(query, values).fetchone()[0]

        count = number("SELECT count(*) FROM conversations WHERE owner = ?", owner)
        if is_new and count > self.saved_conversations:
            raise HistoryError(
                f"You are at the limit of {self.saved_conversations:,} saved conversations:"
                " delete some under Saved work."
            )
        if number(_BYTES.format("owner = ?"), owner, owner) > self.saved_mb * 1e6:
            raise HistoryError(
                f"Your saved work would pass the limit of {self.saved_mb:,g} MB:"
                " delete some under Saved work."
            )
        if number(_BYTES.format("true")) > self.saved_total_mb * 1e6:
            raise HistoryError(
                f"This server's {self.saved_total_mb:,g} MB for saved work are used up:"
                " delete some of yours, or tell its operator."
            )
