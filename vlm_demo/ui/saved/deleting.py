"""Deleting a conversation from everywhere that it has been."""

import shutil
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vlm_demo.runtime import Runtime
from vlm_demo.tasks.saving.keeper import Keeper, remove_copies
from vlm_demo.ui.identity import current_holder
from vlm_demo.ui.previews import RECEIVED, previews_root, uploads_root
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.visitor import visitors_of


def delete_conversation(runtime: Runtime, keeper: Keeper, owner: str, entry_id: str) -> None:
    """Call it while handling one of the owner's events, which tells where their uploads are."""
    sizes = keeper.history.delete(owner, entry_id)
    own = [visitor for visitor in visitors_of(runtime) if visitor.owner == owner]
    indexing = False
    for visitor in own:  # it may be open in several tabs
        if isinstance(visitor, SavedWork) and visitor.entry and visitor.entry.id == entry_id:
            indexing |= any(c.indexing and not c.indexing.finished for c in visitor.tray.sent)
            visitor.clear()
            visitor.remark = "The conversation that was open here has been deleted."
            visitor.tray.follow_indexes()
    in_use = {digest for visitor in own for digest in visitor.digests()}
    sizes = {digest: size for digest, size in sizes.items() if digest not in in_use}
    remove_copies(uploads_root(keeper.data_dir) / RECEIVED / current_holder(), sizes)
    _remove_older(previews_root(keeper.data_dir) / current_holder(), keeper.started)
    _remove_shared(runtime, keeper, sizes)
    if indexing:  # which writes out its text once the page in hand is read
        wait_s = runtime.settings.limits.page_seconds
        again = threading.Timer(wait_s, _remove_shared, (runtime, keeper, sizes))
        again.daemon = True
        again.start()


def _remove_older(previews: Path, started: float) -> None:
    """Previews from before a restart belong to no page, and some may be this conversation's."""
    for folder in previews.glob("*"):
        with suppress(OSError):
            if folder.stat().st_mtime < started:
                shutil.rmtree(folder)


def _remove_shared(runtime: Runtime, keeper: Keeper, sizes: Mapping[str, int]) -> None:
    """The copies that all owners share, unless anybody's work still uses them."""
    in_use = {digest for visitor in visitors_of(runtime) for digest in visitor.digests()}
    unused = {d: size for d, size in sizes.items() if not (d in in_use or keeper.history.holds(d))}
    for digest in unused:
        keeper.remove_working_copy(digest)
    for folder in uploads_root(keeper.data_dir).glob("[0-9a-f]" * 64):  # Gradio's own copies
        remove_copies(folder, unused)
