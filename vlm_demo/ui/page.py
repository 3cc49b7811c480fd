"""Assembles the tabs."""

from collections.abc import Callable

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.ui.draft import keep_controls, keep_selected
from vlm_demo.ui.gradio_internals import WholeUpdates
from vlm_demo.ui.job_tab import JobTab
from vlm_demo.ui.saved_work import Saving
from vlm_demo.ui.sidebar import OPENER, Sidebar
from vlm_demo.ui.tab import Tab
from vlm_demo.ui.tabs.batch.tab import BatchTab
from vlm_demo.ui.tabs.chat import ChatTab
from vlm_demo.ui.tabs.compare import CompareTab
from vlm_demo.ui.tabs.reason import ReasonTab
from vlm_demo.ui.tabs.transcribe.tab import TranscribeTab
from vlm_demo.ui.widgets.controls import html_area
from vlm_demo.ui.widgets.markdown import plain

_CONVERSATIONS: dict[str, Callable[[gr.Blocks, Runtime, Saving], Tab]] = {
    "chat": ChatTab,
    "reason": ReasonTab,
    "compare": CompareTab,
}
_OTHERS: dict[str, Callable[[gr.Blocks, Runtime], JobTab]] = {
    "transcribe": TranscribeTab,
    "batch": BatchTab,
}


def build_page(runtime: Runtime) -> gr.Blocks:
    settings = runtime.settings
    saving = Saving(runtime) if _CONVERSATIONS.keys() & settings.tabs else None
    conversations: dict[str, Tab] = {}
    # No delete_cache: it would remove uploads that are in use, and all of them at a shutdown.
    with WholeUpdates(title=settings.title, analytics_enabled=False) as page:
        html_area(
            f'<header class="masthead"><h1>{plain(settings.title)}</h1>'
            f"<p>{plain(settings.description)}</p>{OPENER if saving else ''}</header>"
        )
        with gr.Tabs() as strip:
            for name in settings.tabs:
                with gr.Tab(name.capitalize(), id=name) as panel:
                    if saving and name in _CONVERSATIONS:
                        conversations[name] = _CONVERSATIONS[name](page, runtime, saving)
                        opened = conversations[name].opened
                    else:
                        opened = _OTHERS[name](page, runtime).opened
                keep_controls(panel, opened)
        keep_selected(page, strip)
        if saving:
            Sidebar(runtime, saving, strip, conversations)
    # Models have their own queues, which can tell a visitor where they stand.
    return page.queue(default_concurrency_limit=None)
