"""Asking for named values, so that each file becomes a row of a table."""

import json
import re
from collections.abc import Sequence

from vlm_demo.core.errors import InputError, VlmDemoError

LONGEST_VALUE = 200  # characters; it also ends a model that repeats itself
_MOST_FIELDS = 64
_OUR_COLUMNS = {
    *("id", "prompt", "predict", "label", "labels", "question", "files"),
    *("error", "notes", "finish_reason", "direct_answer"),
}


def parse_fields(text: str) -> tuple[str, ...]:
    fields = tuple(filter(None, (" ".join(name.split()) for name in re.split("[,;\n]", text))))
    if not 1 <= len(fields) <= _MOST_FIELDS:
        raise InputError(f"Name from 1 to {_MOST_FIELDS} fields, as in vendor,date,total.")
    for name in fields:
        if name in _OUR_COLUMNS:
            raise InputError(
                f"The output has its own column {name}; name the field {name.title()} instead."
            )
        if fields.count(name) > 1:
            raise InputError(f"The field {name} is named twice.")
    return fields


def fields_request(fields: Sequence[str]) -> str:
    keys = ", ".join(json.dumps(name, ensure_ascii=False) for name in fields)
    return f"Read these from the document, and answer in JSON: {keys}. Use null for any it lacks."


def fields_schema(fields: Sequence[str]) -> str:
    value = {"type": ["string", "null"], "maxLength": LONGEST_VALUE}
    schema = {
        "type": "object",
        "properties": dict.fromkeys(fields, value),
        "required": list(fields),
        "additionalProperties": False,
    }
    return json.dumps(schema)


def read_fields(answer: str, fields: Sequence[str], is_cut_short: bool) -> dict[str, object]:
    try:
        found = json.loads(answer)
        return {name: found[name] for name in fields}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        if is_cut_short:
            raise InputError(
                "The answer was cut short before its last field; allow a longer answer."
            ) from error
        raise VlmDemoError("The model did not answer with these fields in JSON.") from error
