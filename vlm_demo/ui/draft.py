"""Keeps the tab on view, and every control on it, across a reload. assets/draft.js holds them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import gradio as gr

from vlm_demo.ui.gradio_internals import Block, BlockContext

_KINDS: dict[type, str] = {
    gr.MultimodalTextbox: "message",
    gr.Textbox: "text",
    **dict.fromkeys((gr.Dropdown, gr.Radio, gr.Checkbox, gr.Slider, gr.Number, gr.File), "other"),
}


def keep_selected(page: gr.Blocks, strip: gr.Tabs) -> None:
    tabs = [child for child in strip.children if isinstance(child, gr.Tab)]
    for tab in tabs:
        tab.select(None, js=f"() => vlmDemo.draft.showing({json.dumps(tab.id)})")
    names = json.dumps([tab.id for tab in tabs])
    page.load(None, None, strip, js=f"() => vlmDemo.draft.reopen({names})")


def keep_controls(tab: gr.Tab, opened: gr.events.Dependency) -> None:
    """They are restored once the tab is `opened`: the draft is newer than any saved settings, and
    a change that reached the server sooner would begin a session in place of the old one."""
    controls, names = list(_controls_in(tab)), Counter[str]()
    for control in controls:
        name = "-".join(re.findall(r"\w+", f"{tab.id} {control.label} control".lower()))
        names[name] += 1
        control.elem_id = control.elem_id or f"{name}-{names[name]}"
        control.elem_classes = [*control.elem_classes, "drafted"]
    described = json.dumps([_describe(control) for control in controls])
    restore, keep = (
        f"(...v) => vlmDemo.draft.{job}({described}, v)" for job in ("restore", "keep")
    )
    opened.then(None, controls, controls, js=restore)
    gr.on([control.change for control in controls], None, controls, js=keep)


def _controls_in(block: Block) -> Iterator[Any]:
    if isinstance(block, BlockContext):
        for child in block.children:
            yield from _controls_in(child)
    elif type(block) in _KINDS and block.visible is True and not _is_password(block):
        yield block


def _is_password(block: Block) -> bool:
    return isinstance(block, gr.Textbox) and block.type == "password"


def _describe(control: Any) -> dict[str, Any]:
    """After a restart, a model that was chosen may no longer be among the choices."""
    choices = [value for _, value in getattr(control, "choices", ())] or None
    kind = _KINDS[type(control)]
    return {"id": control.elem_id, "kind": kind, "initial": control.value, "choices": choices}
