"""Which models `auto` trusts with a page. Reads only what is already on disk."""

from contextlib import suppress

from vlm_demo.backends.checkpoints import downloads, layout
from vlm_demo.backends.families import traits_named, traits_of
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import VlmDemoError

ADVICE = "olmOCR, Qwen2.5-VL and Qwen3-VL suit transcription"


def weakness(entry: ModelEntry) -> str | None:
    """Why the model is unfit, to follow its name, or None if it is fit."""
    if entry.transcribe_prompt:
        return None
    with suppress(VlmDemoError):
        if not entry.server and (snapshot := downloads.find_on_disk(entry)):
            return traits_of(layout.read_json(snapshot.folder / layout.CONFIG), entry.name).weakness
    return traits_named(entry.family).weakness
