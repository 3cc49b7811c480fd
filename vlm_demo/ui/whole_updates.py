"""Keeps a page that lags behind a stream from losing one of its updates."""

from typing import Any

import gradio as gr


class WholeUpdates(gr.Blocks):
    """Gradio streams the edits from one update to the next, and the browser makes them in place,
    even in an update that still waits to be drawn. On a busy machine, "leave the buttons alone"
    would so wipe out the "show Stop" before it. A replaced update stays as it was."""

    def handle_streaming_diffs(
        self, block_fn: Any, data: list, *, final: bool, **others: Any
    ) -> list:
        updates = list(data)  # Gradio overwrites them with their edits
        sent = super().handle_streaming_diffs(block_fn, data, final=final, **others)
        if final:
            return sent
        return [
            [["replace", [], update]] if _edits_an_object(update, edits) else edits
            for update, edits in zip(updates, sent, strict=True)
        ]


def _edits_an_object(update: Any, edits: Any) -> bool:
    return isinstance(update, dict) and isinstance(edits, list) and bool(edits)
