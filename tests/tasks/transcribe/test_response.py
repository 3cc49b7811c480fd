import json

import pytest

from tests.support.pages import reply
from vlm_demo.tasks.transcribe.olmocr import could_become_response, parse_response

FIELDS = {
    "primary_language": "en",
    "is_rotation_valid": True,
    "rotation_correction": 0,
    "is_table": False,
    "is_diagram": False,
    "natural_text": "One\n\n---\n\nTwo: 2",
}
YAML = reply(FIELDS["natural_text"])


@pytest.mark.parametrize(
    "text",
    [json.dumps(FIELDS), f"```json\n{json.dumps(FIELDS)}\n```", YAML, YAML.replace("\n", "\r\n")],
)
def test_json_and_front_matter_give_the_same_response(text):
    assert parse_response(text).model_dump() == FIELDS
    assert all(could_become_response(text[:end]) for end in range(6))


@pytest.mark.parametrize(("written", "read"), [("no", "no"), ("null", None), ("None", None)])
def test_norwegian_is_a_language_and_null_is_none(written, read):
    response = parse_response(reply("", language=written))
    assert (response.primary_language, response.natural_text) == (read, None)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "The page says hello.",
        json.dumps(FIELDS)[:-9],
        json.dumps({**FIELDS, "confidence": 1}),
        json.dumps({**FIELDS, "is_table": "maybe"}),
        YAML.replace("is_table: False\n", ""),
        YAML.replace("is_table: False\n", "is_table: False\nis_table: True\n"),
        reply("Text", correction=45),
    ],
)
def test_anything_else_is_refused(text):
    assert parse_response(text) is None
