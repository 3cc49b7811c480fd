"""The small pieces of the HTML that we render, and the way their clicks reach Python."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import gradio as gr

from vlm_demo.ui.advice import for_visitor
from vlm_demo.ui.widgets.markdown import LATEX_DELIMITERS, plain

Item = TypeVar("Item")
Values = dict[Any, Any]  # by component

# For every listener: we draw our own progress, and the page's events are not an API. Even hidden,
# progress would be rewritten at each message, on every output that any event ever had.
QUIETLY: dict[str, Any] = {
    "show_progress": "hidden",
    "show_progress_on": (),
    "api_visibility": "private",
}
EVERY_TIME = {"trigger_mode": "multiple", **QUIETLY}
OPENING_FILES = '<p class="working" role="status">Opening files</p>'


@dataclass(frozen=True)
class Click:
    name: str
    id: str
    value: str

    @property
    def number(self) -> int | None:
        digits = self.value.strip()
        return int(digits) if digits.isdecimal() and len(digits) < 10 else None

    def among(self, items: Sequence[Item]) -> Item | None:
        """The item that `id` is the index of; the page may be out of date."""
        return next((item for index, item in enumerate(items) if str(index) == self.id), None)


def read_click(event: gr.EventData) -> Click:
    return Click(*(str(getattr(event, name, "")) for name in ("action", "id", "value")))


def action_relay(area_id: str) -> gr.HTML:
    """An unseen component whose `click` event carries each action taken inside `#area_id`."""
    return gr.HTML(js_on_load=f"vlmDemo.relay('{area_id}', trigger)", elem_classes="unseen")


def mailbox(script: str) -> gr.Textbox:
    """An unseen output. The browser runs `script` with each `letter` that is put in it."""
    box = gr.Textbox(visible="hidden")
    box.change(None, box, None, js=f"letter => {{ {script} }}")
    return box


def letter(**content: Any) -> str:
    return json.dumps({**content, "stamp": secrets.token_hex(4)})  # so that each is a change


def html_area(value: str = "", **options: Any) -> gr.HTML:
    """For HTML that assets/style.css styles alone."""
    return gr.HTML(value, apply_default_css=False, js_on_load=None, **options)


def board(value: str, elem_id: str) -> gr.Markdown:
    """For our own escaped HTML with formulas in it. Gradio redraws only the blocks that change,
    and takes a blank line as the end of one."""
    return gr.Markdown(
        value,
        elem_id=elem_id,
        elem_classes="board",
        sanitize_html=False,  # it would strip the buttons' data attributes
        latex_delimiters=LATEX_DELIMITERS,
    )


def action_button(
    action: str,
    target: object,
    label: str,
    value: object = "",
    hint: str = "",
    enabled: bool = True,
    spoken: str = "",
) -> str:
    """`spoken` is the button's name where `label` leans on what is around it."""
    extra = (f' title="{plain(hint)}"' if hint else "") + ("" if enabled else " disabled")
    extra += f' aria-label="{plain(spoken)}"' if spoken else ""
    return (
        f'<button type="button" class="action" data-action="{action}" data-id="{target}"'
        f' data-value="{plain(str(value))}"{extra}>{plain(label)}</button>'
    )


def action_form(
    action: str, target: str, label: str, button: str, value: str = "", kind: str = "text"
) -> str:
    return (
        f'<form class="action-form" data-action="{action}" data-id="{target}">'
        f'<input type="{kind}" value="{plain(value)}" placeholder="{label}" aria-label="{label}"'
        f' autocomplete="off"><button type="submit" class="action">{button}</button></form>'
    )


def copy_button(text: str) -> list[str]:
    return [action_button("copy", "", "Copy", text)] if text else []


def actions_html(actions: Sequence[str]) -> str:
    return f'<div class="actions">{"".join(actions)}</div>' if actions else ""


def pager_html(label: str, back: str, shown: str, *on: str) -> str:
    middle = f'<span class="hint">{shown}</span>'
    return f'<nav class="pager" aria-label="{label}">{back}{middle}{"".join(on)}</nav>'


def progress_line(done_html: str, after_html: str, value: int, total: int, label: str) -> str:
    return (
        f'<div class="progress-line"><p role="status">{done_html}</p>{after_html}'
        f'<progress max="{total}" value="{value}" aria-label="{label}"></progress></div>'
    )


def thumbnail_html(url: str | None) -> str:
    return f'<img src="{url}" alt="">' if url else '<span class="no-preview">No preview</span>'


def original_html(large_page: tuple[str, float], alt: str) -> str:
    """A page from `Tray.large_page`, which opens at full size."""
    url, shape = large_page
    return (
        f'<a href="{url}" target="_blank" class="original"><img src="{url}" alt="{plain(alt)}"'
        f' loading="lazy" style="aspect-ratio:{shape:.4f}"></a>'
    )


def phrases_html(line: str) -> str:
    """A line of facts that wraps only at the dots between them."""
    parts = line.replace(" · ", " ·\n").split("\n")
    return " ".join(f'<span class="phrase">{plain(part)}</span>' for part in parts)


def notes_html(notes: Iterable[str]) -> str:
    items = "".join(f"<li>{plain(for_visitor(note))}</li>" for note in notes)
    return f'<ul class="notes">{items}</ul>' if items else ""


def notice_html(problem: object) -> str:
    text = plain(for_visitor(str(problem or "")))
    return f'<p class="problem" role="alert">{text}</p>' if text else ""
