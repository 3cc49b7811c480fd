"""Starts the page's server."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import gradio as gr
from starlette.applications import Starlette
from starlette.routing import BaseRoute

from vlm_demo.core.settings import on_zero_gpu
from vlm_demo.runtime import Runtime
from vlm_demo.server.cleanup import Cleanup
from vlm_demo.server.guard import Guard, logged_in_user
from vlm_demo.ui.assets import ASSETS, SCRIPTS, STYLES
from vlm_demo.ui.gradio_internals import hang_up, naming_the_caller
from vlm_demo.ui.page import build_page

# Each stream holds one of Gradio's threads; these are for everything else.
_SPARE_THREADS = 40


def launch_page(runtime: Runtime, routes: Sequence[BaseRoute] = ()) -> gr.Blocks:
    """All of `routes` but /health count as the API, which the key opens."""
    settings = runtime.settings
    page = build_page(runtime)
    page.space_id = None  # or Gradio's script asks other hosts for a Space's header and its fonts
    cleanup = Cleanup(runtime)
    guard = Guard(settings, routes, cleanup)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        # This runs before the port opens. As plain middleware, the guard would lie inside Gradio's.
        assert app.middleware_stack
        app.middleware_stack = guard.around(app.middleware_stack)
        if on_zero_gpu():
            app.middleware_stack = naming_the_caller(app.middleware_stack)
        with cleanup.regularly():
            yield

    scripts = (*SCRIPTS, "login.js") if settings.has_login else SCRIPTS
    script = "".join((ASSETS / name).read_text("utf-8") for name in scripts)
    page.launch(
        server_name=settings.host,
        server_port=settings.port,
        root_path=settings.root_path or None,
        auth_dependency=logged_in_user if settings.auth else None,
        theme=_theme(),
        css_paths=[ASSETS / name for name in STYLES],
        head=f"<script>{script}</script>",
        favicon_path=ASSETS / "favicon.svg",
        footer_links=[],
        run_history=False,  # it would keep prompts in the browser's storage
        ssr_mode=False,  # it would answer our own routes with HTML
        # Whatever Gradio's variables say, since each of these would be a way round the guard.
        share=False,
        mcp_server=False,
        num_workers=0,
        app_kwargs={"routes": list(routes), "lifespan": lifespan},
        max_file_size=settings.limits.file_bytes,
        max_threads=settings.limits.waiting_requests + _SPARE_THREADS,
        prevent_thread_lock=True,
        quiet=True,
    )
    guard.starting = False
    return page


def close_page(page: gr.Blocks) -> None:
    """Hang up on open streams, which cancels their work; the server would wait for their end."""
    hang_up(page)
    page.close(verbose=False)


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
