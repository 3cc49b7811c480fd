"""The Batch tab's Fields box, and the editor for what a line of text cannot say."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.text import text_chunks
from vlm_demo.tasks.extract.fields import Field, check_fields, format_fields, parse_fields
from vlm_demo.tasks.extract.schema import from_schema, to_schema
from vlm_demo.tasks.stored.field_sets import delete_field_set, field_sets, save_field_set
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.widgets.controls import (
    Click,
    Values,
    action_button,
    actions_html,
    letter,
    notice_html,
    read_click,
)
from vlm_demo.ui.widgets.pane import (
    Pane,
    entries_html,
    options_html,
    read_form,
    text_input,
    whole_form,
)

_TYPES = {
    "any": "As printed",
    "text": "Text",
    "number": "Number",
    "money": "Money",
    "date": "Date",
    "boolean": "Yes or no",
    "choice": "Choice",
    "table": "Line items",
}
_FRAME = (
    action_button("open", "", "Edit fields and saved sets")
    + '<section class="pane" aria-label="Field editor"><div data-part="sets"></div>'
    '<div data-part="form"></div><div data-part="problem"></div></section>'
)
_SHUT = {"sets": "", "form": "", "problem": ""}


class FieldEditor:
    def __init__(self, box: gr.Textbox, session: Callable[[gr.Request], BatchSession]) -> None:
        self._box, self._session = box, session
        # It holds the descriptions and columns of what the box names, and outlasts a reload too.
        self._schema = gr.Textbox(label="Schema", container=False, elem_classes="unseen")
        self.components = [box, self._schema]
        self._pane = Pane("batch-editor", _FRAME)
        self._pane.listen(self._act, set(self.components), self.components)

    def read(self, values: Values) -> tuple[Field, ...]:
        known = from_schema(json.loads(schema)) if (schema := values[self._schema]) else ()
        if (text := values[self._box] or "") == _summary(known):
            return known
        by_entry = {format_fields([field]): field for field in known}
        entries = filter(None, map(str.strip, re.split("[,;\n]", text)))
        fields = [by_entry.get(entry) or parse_fields(entry)[0] for entry in entries]
        return check_fields(fields) if fields else ()

    def showing(self, fields: Sequence[Field]) -> dict:
        schema = json.dumps(to_schema(fields)) if fields else ""
        return {self._box: _summary(fields), self._schema: schema}

    def _act(self, values: Values, request: gr.Request, event: gr.EventData) -> dict:
        try:
            parts, updates = self._apply(self._session(request), read_click(event), values)
        except VlmDemoError as error:
            parts, updates = {"problem": notice_html(error)}, {}
        return {**updates, self._pane.mailbox: letter(parts={"problem": "", **parts})}

    def _apply(self, session: BatchSession, click: Click, values: Values) -> tuple[dict, dict]:
        shelf, owner = session.shelf, session.owner
        match click.name:
            case "open":
                return {"sets": _sets_html(session), "form": _form_html(self.read(values))}, {}
            case "choose":
                if (schema := field_sets(shelf, owner).get(name := click.value)) is None:
                    raise InputError("That set has been deleted.")
                fields = from_schema(schema)
                parts = {"sets": _sets_html(session, name), "form": _form_html(fields, name)}
                return parts, self.showing(fields)
            case "delete":
                delete_field_set(shelf, owner, click.value)
                return {"sets": _sets_html(session)}, {}
            case "use":
                *entries, (_, name) = read_form(click) or [("", "")]
                fields = _read_fields(entries)
                if name.strip():
                    save_field_set(shelf, owner, name.strip(), to_schema(fields))
                return _SHUT, self.showing(fields)
        return _SHUT, {}


def is_schema(upload: Path) -> bool:
    """A table may be JSON too, but it is a list of rows."""
    if upload.suffix.lower() != ".json" or upload.name == "dataset_info.json":
        return False
    with suppress(VlmDemoError):
        start = next(text_chunks(upload, upload.name), "")
        return not start.lstrip().startswith("[") and '"properties"' in start
    return False


def _summary(fields: Sequence[Field]) -> str:
    return ", ".join(format_fields([field]) for field in fields)


def _read_fields(entries: Sequence[tuple[str, str]]) -> tuple[Field, ...]:
    """A field's controls come first, and then those of its columns."""
    fields: list[Field] = []
    for start in range(0, len(entries) - 3, 4):
        texts: list[Any] = [" ".join(text.split()) for _, text in entries[start : start + 4]]
        name, kind, description, listed = texts
        choices = filter(None, map(str.strip, listed.split("|" if "|" in listed else ",")))
        field = Field(name, kind, description, tuple(choices) if kind == "choice" else ())
        if entries[start][0] != "column":
            fields.append(field)
        elif fields and fields[-1].type == "table" and (name or not fields[-1].columns):
            fields[-1] = replace(fields[-1], columns=(*fields[-1].columns, field))
    if not (fields := [f for f in fields if f != Field("")]):
        raise InputError("Give at least one field a name.")
    return check_fields(fields)


def _sets_html(session: BatchSession, chosen: str = "") -> str:
    """Only the set in the form can be deleted, so saving it again undoes a slip."""
    names = field_sets(session.shelf, session.owner)
    sets = [action_button("choose", "", name, name) for name in names]
    sets += [action_button("delete", "", f"Delete “{chosen}”", chosen)] * bool(chosen)
    return actions_html(sets and ['<span class="hint">Saved sets</span>', *sets])


def _form_html(fields: Sequence[Field], name: str = "") -> str:
    return whole_form(
        "use",
        "",
        _list_html("field", fields or [Field("")])
        + '<div class="actions">'
        + text_input("set", "Name of the set", name, "A name, to save this set")
        + '<button class="action main">Use these fields</button>'
        + action_button("cancel", "", "Cancel")
        + '</div><p class="hint">A JSON Schema file can be added like any document.</p>',
    )


def _list_html(noun: str, fields: Sequence[Field]) -> str:
    def entry(field: Field) -> str:
        types = {k: title for k, title in _TYPES.items() if noun == "field" or k != "table"}
        return (
            text_input(noun, f"Name of the {noun}", field.name, "Name")
            + f'<select name="type" aria-label="Type">{options_html(types, field.type)}</select>'
            + text_input("about", "Description", field.description, "Description (optional)")
            + text_input("choices", "Choices", " | ".join(map(str, field.choices)), "paid | due")
            + (_list_html("column", field.columns) if noun == "field" else "")
        )

    return entries_html(noun, [entry(field) for field in fields], entry(Field("")))
