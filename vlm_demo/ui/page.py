"""Assembles the tabs and starts the server."""

from collections.abc import Sequence

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.ui.assets import ASSETS
from vlm_demo.ui.chat.tab import ChatTab
from vlm_demo.ui.compare.tab import CompareTab
from vlm_demo.ui.controls import html_area
from vlm_demo.ui.previews import previews_root, prune_previews
from vlm_demo.ui.reason.tab import ReasonTab
from vlm_demo.ui.transcribe.tab import TranscribeTab
from vlm_demo.ui.visitor import KEEP_FILES_S

_HEADER = (
    '<header class="masthead"><h1>vlm-demo</h1>'
    "<p>Try a vision-language model on your own images, PDFs and videos.</p></header>"
)
# Each stream holds one of Gradio's threads; these are for everything else.
_SPARE_THREADS = 40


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


def launch_page(runtime: Runtime, routes: Sequence[object] = ()) -> gr.Blocks:
    settings = runtime.settings
    page = build_page(runtime)
    script = "".join((ASSETS / name).read_text("utf-8") for name in ("page.js", "documents.js"))
    page.launch(
        server_name=settings.host,
        server_port=settings.port,
        theme=_theme(),
        css_paths=[ASSETS / "style.css", ASSETS / "boards.css", ASSETS / "documents.css"],
        head=f"<script>{script}</script>",
        favicon_path=ASSETS / "favicon.svg",
        footer_links=[],
        run_history=False,  # it would keep prompts in the browser's storage
        ssr_mode=False,  # it would answer our own routes with HTML
        app_kwargs={"routes": list(routes)},
        max_file_size=settings.limits.file_bytes,
        max_threads=settings.limits.waiting_requests + _SPARE_THREADS,
        prevent_thread_lock=True,
        quiet=True,
    )
    return page


def remove_old_files(runtime: Runtime) -> None:
    runtime.files.store.prune(KEEP_FILES_S)
    runtime.documents.prune(KEEP_FILES_S)
    prune_previews(previews_root(runtime.settings.data_dir), KEEP_FILES_S)


def _theme() -> gr.themes.Base:
    # System fonts only: the page must work with no outside request.
    return gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        radius_size="lg",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        body_background_fill="*neutral_50",
        body_text_color_subdued="*neutral_500",
        block_background_fill_dark="*neutral_900",
        input_background_fill="white",
        input_background_fill_dark="*neutral_800",
        input_border_width="1px",
    )
