"""Starts the page's server."""

from collections.abc import Sequence

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.ui.assets import ASSETS, SCRIPTS, STYLES
from vlm_demo.ui.page import build_page
from vlm_demo.ui.previews import previews_root, prune_previews
from vlm_demo.ui.visitor import KEEP_FILES_S

# Each stream holds one of Gradio's threads; these are for everything else.
_SPARE_THREADS = 40


def launch_page(runtime: Runtime, routes: Sequence[object] = ()) -> gr.Blocks:
    settings = runtime.settings
    page = build_page(runtime)
    script = "".join((ASSETS / name).read_text("utf-8") for name in SCRIPTS)
    page.launch(
        server_name=settings.host,
        server_port=settings.port,
        theme=_theme(),
        css_paths=[ASSETS / name for name in STYLES],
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
