"""Fields to and from JSON Schema."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_demo.core.errors import InputError, first_line
from vlm_demo.core.text import text_chunks
from vlm_demo.tasks.extract.fields import Field, FieldType, check_fields
from vlm_demo.tasks.extract.values import squeezed

Schema = dict[str, Any]

_DEEPEST = 4
_AS_SCHEMA: dict[FieldType, Schema] = {
    "text": {"type": "string"},
    "number": {"type": "number"},
    "money": {"type": "number", "format": "money"},
    "date": {"type": "string", "format": "date"},
    "boolean": {"type": "boolean"},
}
# By format or by type. The first that a schema has decides: a Decimal is a number or a string.
_FROM_SCHEMA: dict[str, FieldType] = {
    **dict.fromkeys(["date", "date-time"], "date"),
    **dict.fromkeys(["money", "currency"], "money"),
    **dict.fromkeys(["number", "integer", "decimal"], "number"),
    **dict.fromkeys(["string", "text"], "text"),
    "boolean": "boolean",
}


def read_schema(path: Path, name: str) -> tuple[Field, ...]:
    try:
        schema = json.loads("".join(text_chunks(path, name)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {first_line(error)}.") from error
    return from_schema(schema, name)


def from_schema(schema: object, name: str = "The schema") -> tuple[Field, ...]:
    import jsonref

    try:
        root = _merged(jsonref.replace_refs(schema, loader=_refuse, merge_props=True))
        if not root.get("properties"):
            raise InputError('It needs "properties", with one entry for each field.')
        return check_fields(list(_fields(root, ())))
    except InputError as error:
        raise InputError(f"{name} cannot be used. {error}") from error
    except jsonref.JsonRefError as error:
        where = error.reference["$ref"]
        raise InputError(f"{name} refers to {where}, which it does not define.") from error
    except (AttributeError, TypeError, RecursionError) as error:
        raise InputError(f"{name} is not a JSON Schema ({first_line(error)}).") from error


def to_schema(fields: Sequence[Field]) -> Schema:
    root: Schema = {"type": "object", "properties": {}}
    for field in fields:
        *parents, key = field.path or (field.name,)
        home = root
        for parent in parents:
            home = home["properties"].setdefault(parent, {"type": "object", "properties": {}})
        home["properties"][key] = _schema_of(field)
    return root


def nested(fields: Sequence[Field], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in the shape of the schema that the fields came from."""
    root: dict[str, Any] = {}
    for field in fields:
        *parents, key = field.path or (field.name,)
        home, value = root, values[field.name]
        for parent in parents:
            home = home.setdefault(parent, {})
        is_table = value and field.columns and field.columns[0].name
        home[key] = [nested(field.columns, row) for row in value] if is_table else value
    return root


def _refuse(address: str) -> None:
    raise ValueError(address)  # jsonref would fetch it, or read it from this machine


def _schema_of(field: Field) -> Schema:
    schema = dict(_AS_SCHEMA.get(field.type, {}))
    if field.type == "choice":
        schema["enum"] = list(field.choices)
    elif field.type == "table":
        first = field.columns[0]
        items = to_schema(field.columns) if first.name else _schema_of(first)
        schema |= {"type": "array", "items": items}
    return schema | ({"description": field.description} if field.description else {})


def _merged(schema: Any) -> Schema:
    """One schema for all the branches of anyOf, oneOf and allOf, with `type` as a list."""
    if schema is not True and not isinstance(schema, Mapping):
        raise InputError(
            f'It has {str(schema)[:40]} where an object such as {{"type": "string"}} belongs.'
        )
    own = {} if schema is True else {key: v for key, v in schema.items() if v is not None}
    branches = [_merged(each) for key in ("allOf", "anyOf", "oneOf") for each in own.get(key, ())]
    own["type"] = [kind] if isinstance(kind := own.get("type", []), str) else list(kind)
    own["enum"] = [own["const"]] if "const" in own else list(own.get("enum", ()))
    for branch in branches:
        lists = {key: own[key] + branch[key] for key in ("type", "enum")}
        properties = {**branch.get("properties", {}), **own.get("properties", {})}
        own = branch | own | lists | {"properties": properties}
    return own


def _fields(schema: Schema, path: tuple[str, ...], depth: int = 0) -> Iterator[Field]:
    if depth > _DEEPEST:
        raise InputError(f"It holds itself, or has objects more than {_DEEPEST} deep.")
    for key, entry in schema["properties"].items():
        own, keys = _merged(entry), (*path, key)
        if own.get("properties"):
            yield from _fields(own, keys, depth + 1)
        else:
            yield _field(own, keys, depth)


def _field(schema: Schema, keys: tuple[str, ...], depth: int) -> Field:
    name, kinds = ".".join(keys), [kind for kind in schema["type"] if kind != "null"]
    title = schema.get("title", "")  # pydantic makes one from the name, or from an enum's class
    is_telling = not schema["enum"] and squeezed(title) != squeezed("".join(keys[-1:]))
    description = " ".join(schema.get("description", title * is_telling).split())
    kinds = [] if {*kinds} == {"integer", "string"} else kinds  # a code, which may have letters
    choices = tuple(dict.fromkeys(each for each in schema["enum"] if each not in (None, "")))
    columns: tuple[Field, ...] = ()
    known = (ours for key, ours in _FROM_SCHEMA.items() if key in (*kinds, schema.get("format")))
    kind: FieldType = "choice" if choices else next(known, "any")
    if "array" in kinds or "items" in schema:
        items, kind = _merged(schema.get("items", True)), "table"
        is_table = items.get("properties")
        columns = tuple(_fields(items, (), depth + 1) if is_table else [_field(items, (), depth)])
    elif kind == "any" and kinds:
        raise InputError(
            f"The field {name} has the type “{kinds[0]}”. Use string, number, integer, boolean,"
            " array, or an object with properties."
        )
    return Field(name, kind, description, choices, columns, keys if len(keys) > 1 else ())
