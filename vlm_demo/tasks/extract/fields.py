"""What to read from a document: named, typed fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from vlm_demo.core.errors import InputError

# "any" is a field whose type was not given: it follows what the document prints.
FieldType = Literal["any", "text", "number", "money", "date", "boolean", "choice", "table"]
TYPES: tuple[FieldType, ...] = get_args(FieldType)

_INLINE: dict[str, FieldType] = {name: name for name in TYPES[1:6]}
_MOST_FIELDS, _MOST_CHOICES, _LONGEST_TEXT = 64, 300, 2_000


@dataclass(frozen=True)
class Field:
    name: str
    type: FieldType = "any"
    description: str = ""
    choices: tuple[str | float, ...] = ()
    columns: tuple["Field", ...] = ()  # of a table; a plain list has one, with no name
    path: tuple[str, ...] = ()  # its keys, if a schema has it inside another object

    @property
    def words(self) -> str:
        """The name as a document would print it: dueDate and due_date are "due date"."""
        spaced = re.sub(r"(?<=[a-z])[A-Z](?=[a-z])", lambda m: f" {m[0].lower()}", self.name)
        return " ".join(re.sub(r"_|(?<=\w)\.(?=\w)", " ", spaced).split())


def parse_fields(text: str) -> tuple[Field, ...]:
    """Such as "vendor,total:money,status:paid|due"."""
    entries = filter(None, (" ".join(entry.split()) for entry in re.split("[,;\n]", text)))
    return check_fields([_parse_field(entry) for entry in entries])


def format_fields(fields: Sequence[Field]) -> str:
    """For display: only a schema keeps descriptions and columns."""
    kinds = ("|".join(map(str, field.choices)) or field.type for field in fields)
    pairs = zip(fields, kinds, strict=True)
    return ",".join(f.name if f.type == "any" else f"{f.name}:{kind}" for f, kind in pairs)


def check_fields(fields: Sequence[Field]) -> tuple[Field, ...]:
    if not 1 <= len(fields) <= _MOST_FIELDS:
        raise InputError(f"Name from 1 to {_MOST_FIELDS} fields, as in vendor,date,total.")
    names = [field.name for field in fields]
    for field in fields:
        if not field.name.strip():
            raise InputError("A field has no name.")
        if names.count(field.name) > 1:
            raise InputError(f"The field {field.name} is named twice.")
        if problem := _problem(field):
            raise InputError(f"The field {field.name[:80]} {problem}.")
        if field.columns and [column.name for column in field.columns] != [""]:
            check_fields(field.columns)
    return tuple(fields)


def _problem(field: Field) -> str:
    texts = [field.name, field.description, *map(str, field.choices)]
    if field.type not in TYPES:
        return f"has the type {field.type}, which is none of {', '.join(TYPES)}"
    if max(map(len, texts)) > _LONGEST_TEXT:
        return f"has a name, description or choice over the limit of {_LONGEST_TEXT:,} characters"
    if field.type == "choice" and not 1 <= len(field.choices) <= _MOST_CHOICES:
        return f"is a choice, so it needs from 1 to {_MOST_CHOICES} values to choose from"
    if field.type == "table" and not field.columns:
        return "is a table, so it needs columns"
    if any(column.type == "table" for column in field.columns):
        return "has a list inside a list, which cannot be read"
    return ""


def _parse_field(entry: str) -> Field:
    name, _, kind = (part.strip() for part in entry.partition(":"))
    if not kind:
        return Field(name)
    if "|" in kind:
        choices = dict.fromkeys(filter(None, map(str.strip, kind.split("|"))))
        return Field(name, "choice", choices=tuple(choices))
    if kind.lower() not in _INLINE:
        raise InputError(
            f"The field {name} has the type “{kind}”. Use {', '.join(_INLINE)}, or choices such as"
            " paid|due; a table needs a JSON Schema."
        )
    return Field(name, _INLINE[kind.lower()])
