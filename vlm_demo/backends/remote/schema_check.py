"""Whether a JSON value is surely outside a schema. In doubt, it fits.

A validator would run a client's `pattern` through `re`, where a short one can take hours. So
patterns, formats and multiples go unchecked: the aim is to notice a server that ignores schemas.
"""

import operator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}
_BOUNDS = {
    "object": {"minProperties": operator.ge, "maxProperties": operator.le},
    "array": {"minItems": operator.ge, "maxItems": operator.le},
    "string": {"minLength": operator.ge, "maxLength": operator.le},
    "number": {
        "minimum": operator.ge,
        "maximum": operator.le,
        "exclusiveMinimum": operator.gt,
        "exclusiveMaximum": operator.lt,
    },
}


def fits(value: Any, schema: dict[str, Any]) -> bool:
    """`schema` is one that `checked_grammar` has accepted."""
    with suppress(RecursionError):
        return _Check(schema).fits(value, schema)
    return True


class _Check:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._known: dict[tuple[int, int], bool] = {}  # or nested choices would multiply the work

    def fits(self, value: Any, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        key = id(value), id(schema)
        if key not in self._known:
            self._known[key] = (
                _fits_alone(value, schema)
                and self._fits_others(value, schema)
                and all(self.fits(*member) for member in _members(value, schema))
            )
        return self._known[key]

    def _fits_others(self, value: Any, schema: dict[str, Any]) -> bool:
        required = (self._target(schema.get("$ref", "")), *schema.get("allOf", ()))
        choices = (schema[name] for name in ("anyOf", "oneOf") if name in schema)
        return all(self.fits(value, each) for each in required) and all(
            any(self.fits(value, each) for each in choice) for choice in choices
        )

    def _target(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found


def _fits_alone(value: Any, schema: dict[str, Any]) -> bool:
    kind = _TYPES[type(value)]
    kinds = {kind, "integer"} if kind == "number" and value % 1 == 0 else {kind}
    wanted = schema.get("type", kind)
    size = len(value) if isinstance(value, dict | list | str) else value
    bounds = ((holds, schema.get(name)) for name, holds in _BOUNDS.get(kind, {}).items())
    return (
        not kinds.isdisjoint([wanted] if isinstance(wanted, str) else wanted)
        and value == schema.get("const", value)
        and value in schema.get("enum", [value])
        and all(holds(size, bound) for holds, bound in bounds if isinstance(bound, int | float))
        and (kind != "object" or all(name in value for name in schema.get("required", ())))
    )


def _members(value: Any, schema: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each property or item, with the schema that is known to hold for it."""
    if isinstance(value, dict):
        named = schema.get("properties", {})
        rest = None if "patternProperties" in schema else schema.get("additionalProperties")
        return [(item, named.get(name, rest)) for name, item in value.items()]
    if isinstance(value, list):
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        return [(item, first[n] if n < len(first) else rest) for n, item in enumerate(value)]
    return []
