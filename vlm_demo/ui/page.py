"""Assembles the tabs."""

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.ui.chat.tab import ChatTab
from vlm_demo.ui.compare.tab import CompareTab
from vlm_demo.ui.controls import html_area
from vlm_demo.ui.reason.tab import ReasonTab
from vlm_demo.ui.transcribe.tab import TranscribeTab
from vlm_demo.ui.visitor import KEEP_FILES_S

_HEADER = (
    '<header class="masthead"><h1>vlm-demo</h1>'
    "<p>Try a vision-language model on your own images, PDFs and videos.</p></header>"
)


def build_page(runtime: Runtime) -> gr.Blocks:
    with gr.Blocks(
        title="vlm-demo", analytics_enabled=False, delete_cache=(3600, KEEP_FILES_S)
    ) as page:
        html_area(_HEADER)
        with gr.Tabs():
            for label, tab in (("Chat", ChatTab), ("Reason", ReasonTab), ("Compare", CompareTab)):
                with gr.Tab(label):
                    tab(page, runtime)
            with gr.Tab("Transcribe"):
                TranscribeTab(page, runtime)
    # Models have their own queues, which can tell a visitor where they stand.
    return page.queue(default_concurrency_limit=None)
