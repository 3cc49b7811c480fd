"""olmOCR's PageResponse, read from JSON or from YAML front matter."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictBool, ValidationError

_FENCED = re.compile(r"```\w*\n(.*?)\n?```", re.DOTALL)
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*(?:\n(.*))?", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None, "~": None, "": None}
_SURROGATES = re.compile("[\ud800-\udfff]")  # JSON can spell them, but UTF-8 cannot hold them


class PageResponse(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    primary_language: str | None
    is_rotation_valid: StrictBool
    rotation_correction: Literal[0, 90, 180, 270]
    is_table: StrictBool
    is_diagram: StrictBool
    natural_text: str | None


def parse_response(reply: str) -> PageResponse | None:
    """None unless the reply holds exactly the six fields, each of its type."""
    reply = reply.replace("\r\n", "\n").strip()
    if fenced := _FENCED.fullmatch(reply):
        reply = fenced[1].strip()
    try:
        fields = json.loads(reply, strict=False) if reply.startswith("{") else _front_matter(reply)
        if isinstance(text := fields.get("natural_text"), str):
            fields["natural_text"] = _SURROGATES.sub("\ufffd", text).strip() or None
        return PageResponse.model_validate(fields)
    except (ValueError, ValidationError, RecursionError):
        return None


def could_become_response(start: str) -> bool:
    """Lets a hopeless reply be stopped at its first word."""
    start = start.lstrip()[:3]
    return start.startswith("{") or "---".startswith(start) or "```".startswith(start)


def _front_matter(reply: str) -> dict[str, Any]:
    """Not by a YAML library, which reads Norwegian's code, `no`, as false."""
    match = _FRONT_MATTER.fullmatch(reply)
    if not match:
        raise ValueError("no front matter")
    fields: dict[str, Any] = {"natural_text": match[2]}
    for line in filter(str.strip, match[1].splitlines()):
        key, value = (part.strip().strip("\"'") for part in line.split(":", 1))
        if key in fields:
            raise ValueError(f"{key} is given twice")
        fields[key] = int(value) if value.isdecimal() else _WORDS.get(value.lower(), value)
    return fields
