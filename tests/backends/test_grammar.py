import json
import subprocess
from unittest.mock import patch

import pytest

from vlm_demo.backends.grammar import checked_grammar, read_schema
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Sampling


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be an object"),
        ("[" * 50_000, "nested too deeply"),
        ('{"type": "array", "uniqueItems": true}', "'uniqueItems' cannot be enforced"),
        ('{"properties": {"a": {"anyOf": [{"maxlength": 3}]}}}', "'maxlength'"),
        ('{"$defs": {"a": {"items": {"not": {}}}}}', "'not'"),
        ('{"x-guidance": {"lenient": true}}', "'x-guidance'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_schema_that_cannot_be_read_or_enforced_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        read_schema(schema)


def test_annotations_go_but_fields_and_values_of_the_same_names_stay():
    kept = {"properties": {"title": {"const": {"not": 1}}, "not": True}, "required": ["title"]}
    notes = {"$schema": "http://json-schema.org/draft-04/schema#", "title": "A", "x-mine": 1}
    assert read_schema(json.dumps(notes | kept)) == kept


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"$ref": "#/missing"}, "Pointer '/missing' does not exist"),
        ({"const": float("nan")}, "expected value.$"),
        ({"$ref": "#"}, "no answer can match it"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ".*use anyOf"),
    ],
)
def test_llguidances_refusal_of_a_schema_names_the_cause(schema, cause):
    with pytest.raises(InputError, match=f"^The JSON schema cannot be enforced: {cause}"):
        checked_grammar(Sampling(json_schema=json.dumps(schema)), " ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        ("(a", "unclosed group"),
        ("a(?=b)", "look-around"),
        (r"(a)\1", "backreferences"),
        (r"a[^\s\S]", "no answer can match it"),
        ("a\\", "it ends in half an escape"),
        ("\ud800", "it is not valid Unicode"),
        ("a?" * 20_000, "it is too complex"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_regex_is_refused_with_the_cause(regex, cause):
    with pytest.raises(InputError, match=f"^The regex cannot be enforced: {cause}"):
        checked_grammar(Sampling(regex=regex), "")


def test_a_trial_is_remembered_for_its_owner_alone():
    with patch("subprocess.run", wraps=subprocess.run) as trial:
        for owner in ("ada", "ada", "bob"):
            checked_grammar(Sampling(regex="whose (is|was) it"), "", owner)
    assert trial.call_count == 2
