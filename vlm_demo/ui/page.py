"""Assembles the tabs, and keeps what is chosen on them across a reload, in assets/draft.js."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import gradio as gr

from vlm_demo.runtime import Runtime
from vlm_demo.ui.gradio_internals import Block, BlockContext, WholeUpdates, start_queue
from vlm_demo.ui.saved_work import Saving
from vlm_demo.ui.sidebar import OPENER, Sidebar
from vlm_demo.ui.tabs.batch import BatchTab
from vlm_demo.ui.tabs.chat import ChatTab
from vlm_demo.ui.tabs.compare import CompareTab
from vlm_demo.ui.tabs.reason import ReasonTab
from vlm_demo.ui.tabs.transcribe.tab import TranscribeTab
from vlm_demo.ui.widgets.controls import html_area
from vlm_demo.ui.widgets.markdown import plain

_TABS: dict[str, Any] = {
    tab.name: tab for tab in (ChatTab, ReasonTab, CompareTab, TranscribeTab, BatchTab)
}
_DRAFTED: dict[type, str] = {
    gr.MultimodalTextbox: "message",
    gr.Textbox: "text",
    **dict.fromkeys((gr.Dropdown, gr.Radio, gr.Checkbox, gr.Slider, gr.Number, gr.File), "other"),
}


def build_page(runtime: Runtime) -> gr.Blocks:
    settings = runtime.settings
    saving, tabs = Saving(runtime), dict[str, Any]()
    # No delete_cache: it would remove uploads that are in use, and all of them at a shutdown.
    with WholeUpdates(title=settings.title, analytics_enabled=False) as page:
        html_area(
            f'<header class="masthead"><h1>{plain(settings.title)}</h1>'
            f"<p>{plain(settings.description)}</p>{OPENER}</header>"
        )
        with gr.Tabs() as strip:
            for name in settings.tabs:
                with gr.Tab(name.capitalize(), id=name) as panel:
                    tab = tabs[name] = _TABS[name](page, runtime, saving)
                panel.select(None, js=f"() => vlmDemo.draft.showing('{name}')")
                _keep_controls(panel, tab.opened)
        page.load(None, None, strip, js=f"() => vlmDemo.draft.reopen({json.dumps(settings.tabs)})")
        Sidebar(runtime, saving, strip, tabs)
    return start_queue(page)


def _keep_controls(tab: gr.Tab, opened: gr.events.Dependency) -> None:
    """They are restored once the tab is `opened`: the draft is newer than any saved settings, and
    a change that reached the server sooner would begin a session in place of the old one."""
    controls, names, described = list(_controls_in(tab)), Counter[str](), []
    for control in controls:
        name = "-".join(re.findall(r"\w+", f"{tab.id} {control.label} control".lower()))
        names[name] += 1
        control.elem_id = control.elem_id or f"{name}-{names[name]}"
        control.elem_classes = [*control.elem_classes, "drafted"]
        about = {"id": control.elem_id, "kind": _DRAFTED[type(control)], "initial": control.value}
        # After a restart, a model that was chosen may no longer be among the choices.
        if hasattr(control, "choices") and not getattr(control, "allow_custom_value", False):
            about["choices"] = [value for _, value in control.choices]
        described.append(about)
    call = f"({json.dumps(described)}, values)"
    opened.then(None, controls, controls, js=f"(...values) => vlmDemo.draft.restore{call}")
    changes = [control.change for control in controls]
    gr.on(changes, None, controls, js=f"(...values) => vlmDemo.draft.keep{call}")


def _controls_in(block: Block) -> Iterator[Any]:
    is_password = isinstance(block, gr.Textbox) and block.type == "password"
    if isinstance(block, BlockContext):
        for child in block.children:
            yield from _controls_in(child)
    elif type(block) in _DRAFTED and block.visible is True and not is_password:
        yield block
