"""Sets of fields that an owner has saved by name, each as a JSON Schema."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vlm_demo.history.store import DamagedError, checked_name
from vlm_demo.tasks.stored.datasets import id_for
from vlm_demo.tasks.stored.shelf import Shelf

_KIND = "fields"


def field_sets(shelf: Shelf, owner: str) -> dict[str, dict[str, Any]]:
    found = {}
    for entry in shelf.entries(owner, _KIND):
        with suppress(DamagedError, LookupError, TypeError):
            body = shelf.history.load(owner, entry.id)[1]
            found[body["name"]] = body["schema"]
    return dict(sorted(found.items()))


def save_field_set(shelf: Shelf, owner: str, name: str, schema: Mapping[str, Any]) -> None:
    """Replaces the one of that name."""
    name = checked_name(name)
    body = {"name": name, "schema": schema}
    shelf.history.save(owner, _KIND, name, body, {}, under=id_for(owner, _KIND, name))


def delete_field_set(shelf: Shelf, owner: str, name: str) -> None:
    shelf.history.delete(owner, id_for(owner, _KIND, checked_name(name)))
