"""Deleting a conversation from everywhere that it has been."""

from collections.abc import Mapping

from vlm_demo.core.keyring import Keyring, cache_key
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.saving.saved_files import SavedFiles, remove_copies
from vlm_demo.ui.identity import current_holder
from vlm_demo.ui.previews import RECEIVED, remove_previews, uploads_root
from vlm_demo.ui.saved.work import SavedWork
from vlm_demo.ui.visitor import files_in_use, visitors_of


def delete_conversation(
    runtime: Runtime, saved_files: SavedFiles, owner: str, entry_id: str
) -> None:
    """Call it while handling one of the owner's events, which tells where their uploads are."""
    data_dir = runtime.settings.data_dir
    own = [visitor for visitor in visitors_of(runtime) if visitor.owner == owner]
    for visitor in own:  # first, or a tab that is still answering would save it anew
        if isinstance(visitor, SavedWork) and visitor.entry and visitor.entry.id == entry_id:
            visitor.clear()
            visitor.remark = "The conversation that was open here has been deleted."
            visitor.tray.follow_indexes()
    sizes = saved_files.history.delete_files(owner, entry_id)
    in_use = {digest for visitor in own for digest in visitor.digests()}
    sizes = {digest: size for digest, size in sizes.items() if digest not in in_use}
    needed, needed_uploads = files_in_use(runtime)
    remove_copies(uploads_root(data_dir) / RECEIVED / current_holder(), sizes, needed_uploads)
    remove_previews(data_dir, sizes)
    for digest in sizes:
        runtime.documents.forget(cache_key(digest, Keyring(owner)))
    _remove_shared(runtime, saved_files, {d: size for d, size in sizes.items() if d not in needed})
    saved_files.history.delete(owner, entry_id)  # last, since even this needs some free space


def _remove_shared(runtime: Runtime, saved_files: SavedFiles, sizes: Mapping[str, int]) -> None:
    """The copies that all owners share, unless anybody's saved work still uses them."""
    unused = {
        digest: size for digest, size in sizes.items() if not saved_files.history.holds(digest)
    }
    for digest in unused:
        saved_files.remove_working_copy(digest)
        runtime.documents.forget(digest)
    for folder in uploads_root(runtime.settings.data_dir).glob("[0-9a-f]" * 64):  # Gradio's copies
        remove_copies(folder, unused)
