"""From the name of a folder or a Hub repository to its files, leaving the weights aside."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from vlm_demo.backends.checkpoints import hub, layout
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.core.errors import UnusableModelError

_HUB_NAME = r"[A-Za-z0-9_]+(?:[.-][A-Za-z0-9_]+)*"
_HUB_ID = re.compile(f"{_HUB_NAME}/{_HUB_NAME}")


class UnknownSourceError(UnusableModelError):
    """Neither a folder nor a repository; perhaps a mistyped catalog name."""


def local_folder(source: str) -> Path | None:
    try:
        path = Path(source).expanduser()
        return path.resolve() if source and path.is_dir() else None
    except (OSError, RuntimeError, ValueError):  # too long, an unknown ~user, a NUL
        return None


def is_hub_id(source: str) -> bool:
    return _HUB_ID.fullmatch(source) is not None and len(source) < 194


def find(
    source: str, revision: str | None = None, kind: layout.Kind = layout.CHECKPOINT
) -> Snapshot | None:
    """What is already on disk. Never touches the network."""
    if folder := local_folder(source):
        return Snapshot.on_disk(folder, kind=kind)
    return hub.cached(source, revision, kind) if is_hub_id(source) else None


def fetch(
    source: str,
    revision: str | None,
    check: Callable[[Path], None],
    kind: layout.Kind = layout.CHECKPOINT,
) -> Snapshot:
    """`check` may refuse the folder on the strength of its config alone."""
    if snapshot := find(source, revision, kind):
        check(snapshot.folder)
        return snapshot
    if not is_hub_id(source):
        raise _not_a_source(source)
    try:
        return hub.fetch(source, revision, check, kind)
    except hub.NotOnHubError as error:
        raise UnknownSourceError(str(error)) from error


def _not_a_source(source: str) -> UnusableModelError:
    shown = source if source.isprintable() and 0 < len(source) < 300 else repr(source[:80])
    if re.match(r"https?://", source):
        return UnusableModelError(f"{shown} is an address; give the Hub id alone, as owner/name.")
    if os.path.isfile(source):  # noqa: PTH113 - unlike Path's, it never raises
        return UnusableModelError(f"{shown} is a file; name the folder with {layout.CONFIG} in it.")
    if re.search(r"[/\\]", source):
        return UnusableModelError(f"The model folder {shown} does not exist; check the path.")
    return UnknownSourceError(f"{shown} is not a catalog name, a folder or a Hub id (owner/name).")
