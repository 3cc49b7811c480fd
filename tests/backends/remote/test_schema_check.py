"""A wrong refusal costs a good answer, so whatever JSON Schema allows must pass."""

import json

import pytest

from tests.support.hosting import question
from vlm_demo.backends.remote.backend import AnswerShape

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0}, "y": {"enum": ["a", None]}},
    "required": ["x", "y"],
    "additionalProperties": False,
}
OPTIONAL = {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}], "$defs": {"a/b": POINT}}
TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
PAIR = {"prefixItems": [{"type": "string", "minLength": 1}], "items": {"type": ["number", "null"]}}
BOTH = {"allOf": [{"required": ["b"]}, {"properties": {"a": {"const": {"p": 1, "q": 2}}}}]}
PATTERNED = {"patternProperties": {"^n": {"type": "number"}}, "additionalProperties": False}


def fits(value, schema):
    return AnswerShape(question(json_schema=json.dumps(schema))).allows(
        json.dumps(value), whole=True
    )


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (POINT, {"y": None, "x": 3.0}, {"x": 3.5, "y": None}),
        (POINT, {"x": 0, "y": "a"}, {"x": -1, "y": "a"}),
        (POINT, {"x": 1, "y": "a"}, {"x": True, "y": "a"}),
        (POINT, {"x": 1, "y": "a"}, {"x": 1, "y": "b"}),
        (POINT, {"x": 1, "y": "a"}, {"x": 1, "y": "a", "z": 0}),
        (OPTIONAL, {"y": "a", "x": 1}, {"y": "a"}),
        (OPTIONAL, None, "null"),
        (TREE, [[], [[]]], [[], [[], [], []]]),
        (PAIR, ["a", 1e3, None], ["", 1]),
        (PAIR, ["a"], ["a", "b"]),
        (BOTH, {"b": 0, "a": {"q": 2, "p": 1}}, {"b": 0, "a": {"p": 1}}),
        (PATTERNED | {"type": "object"}, {"n1": 1}, {"n1": "1"}),
        ({"type": "string", "pattern": "^(a+)+$"}, "aaa", "a" * 90 + "b"),
        ({"type": "string", "format": "date"}, "2024-02-29", "29/02/2024"),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "array", "items": [{"type": "string"}]}, ["a"], [1]),
    ],
)
def test_only_a_value_outside_the_schema_is_refused(schema, good, bad):
    assert fits(good, schema) and not fits(bad, schema)


def test_choices_within_choices_are_each_tried_once():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in "ab"]} for n in range(40)}
    assert not fits(1, {"$ref": "#/$defs/0", "$defs": levels | {"40": {"type": "string"}}})
