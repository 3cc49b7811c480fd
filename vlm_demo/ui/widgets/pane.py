"""A part of the page that people type in. Only its own actions redraw it, in assets/batch.js."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from vlm_demo.core.errors import InputError
from vlm_demo.ui.widgets.controls import EVERY_TIME, Click, action_relay, html_area, mailbox
from vlm_demo.ui.widgets.markdown import plain


class Pane:
    def __init__(self, elem_id: str, html: str) -> None:
        """A `letter` in `mailbox` fills the elements of `html` that have a data-part."""
        html_area(html, elem_id=elem_id)
        self.mailbox = mailbox(f"vlmDemo.fill('{elem_id}', letter)")
        self._relay = action_relay(elem_id)

    def listen(self, act: Callable[..., Any], inputs: Any, outputs: Sequence[Any]) -> None:
        self._relay.click(act, inputs, [self.mailbox, *outputs], **EVERY_TIME)


def whole_form(action: str, target: str, inside: str) -> str:
    """It sends all its named controls, for `read_form`."""
    about = f'data-action="{action}" data-id="{target}" data-whole autocomplete="off"'
    return f'<form {about}><input type="hidden">{inside}</form>'


def read_form(click: Click) -> list[tuple[str, str]]:
    """Each control's name and text, in their order."""
    try:
        return [(str(name), str(text)) for name, text in json.loads(click.value)]
    except (ValueError, TypeError) as error:
        raise InputError("The form did not arrive whole; send it again.") from error


def text_input(name: str, label: str, text: str, hint: str = "") -> str:
    return (
        f'<input type="text" name="{name}" value="{plain(text)}" aria-label="{plain(label)}"'
        f' placeholder="{plain(hint)}">'
    )


def entries_html(noun: str, entries: Sequence[str], blank: str) -> str:
    """A list to which the browser adds copies of `blank`, and from which it removes any entry."""
    remove = f'<button type="button" class="action" data-remove aria-label="Remove {noun}">✕'
    *items, new = (
        f'<div class="entry">{each}{remove}</button></div>' for each in (*entries, blank)
    )
    add = f'<button type="button" class="action" data-add>Add {noun}</button>'
    return f'<div class="entries">{"".join(items)}{add}<template>{new}</template></div>'


def options_html(options: dict[str, str], chosen: str) -> str:
    return "".join(
        f'<option value="{plain(value)}"{" selected" * (value == chosen)}>{plain(title)}</option>'
        for value, title in options.items()
    )
