"""Reads a JSON schema, and refuses the keywords that llguidance would pass over in silence."""

import json
from typing import Any

from vlm_demo.backends.constraints.errors import ConstraintError
from vlm_demo.core.errors import first_line

_HOLD_SCHEMAS = {
    *("anyOf", "oneOf", "allOf"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_VALUES = {
    *("type", "const", "enum", "required", "$ref", "$id", "$anchor"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# They rule no answer out. `$schema` goes too, or an old draft would turn newer keywords off.
_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
    "discriminator",
}


def read_schema(text: str) -> dict[str, Any]:
    """The schema without its annotations."""
    try:
        schema = _enforced(json.loads(text))
    except ValueError as error:
        raise ConstraintError(f"The JSON schema is not valid JSON: {first_line(error)}.") from None
    except RecursionError:
        raise ConstraintError("The JSON schema is nested too deeply; simplify it.") from None
    if not isinstance(schema, dict):
        raise ConstraintError('The JSON schema must be an object, such as {"type": "object"}.')
    return schema


def _enforced(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_enforced(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            kept[keyword] = _enforced(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _enforced(item) for name, item in value.items()}
        elif keyword in _HOLD_VALUES | _HOLD_NAMED_SCHEMAS:
            kept[keyword] = value
        elif not _is_annotation(keyword):
            raise ConstraintError(
                f"The JSON schema's keyword {keyword[:60]!r} cannot be enforced; remove it."
            )
    return kept


def _is_annotation(keyword: str) -> bool:
    return keyword in _ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance")
