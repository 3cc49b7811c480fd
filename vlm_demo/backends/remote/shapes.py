"""Checks an answer against its JSON schema or pattern, which some servers take and then ignore."""

import json
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from vlm_demo.backends.constraints.grammar import checked_grammar
from vlm_demo.core.options import Sampling


class Shape:
    def __init__(self, sampling: Sampling) -> None:
        """Raises `InputError` for a schema or pattern that cannot be used."""
        self._grammar = checked_grammar(sampling, opening="")
        self._schema = json.loads(sampling.json_schema) if sampling.json_schema else None
        self.title = "JSON schema" if sampling.json_schema else "regex"

    def allows(self, text: str, whole: bool) -> bool:
        """An answer that is not `whole` need only have begun well."""
        if self._schema is None:
            return _matches(self._grammar, text, whole)
        # The grammar knows one order of keys and one way to escape; JSON allows others.
        if not whole:
            any_json = LLMatcher.grammar_from_json_schema("{}")
            return _matches(any_json, text.strip().partition("\\")[0], whole)
        try:
            value = json.loads(text)
        except ValueError:
            return False
        values = (value, _in_order(value, self._schema, self._schema))
        forms = (text.strip(), *(json.dumps(each, ensure_ascii=False) for each in values))
        return any(_matches(self._grammar, form, whole) for form in forms)


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def _matches(grammar: str, text: str, whole: bool) -> bool:
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    consumed = matcher.consume_tokens(list(text.encode(errors="replace")))
    return consumed and (not whole or matcher.is_accepting())


def _in_order(value: Any, schema: Any, root: Any) -> Any:
    """The value with its keys in the schema's order."""
    if not isinstance(schema, dict):
        return value
    for group in ("$defs", "definitions"):
        name = str(schema.get("$ref")).removeprefix(f"#/{group}/")
        schema = root.get(group, {}).get(name) or schema
        if not isinstance(schema, dict):
            return value
    if isinstance(value, list):
        return [_in_order(item, schema.get("items"), root) for item in value]
    if not isinstance(value, dict):
        return value
    known = schema.get("properties", {})
    keys = dict.fromkeys([*(key for key in known if key in value), *value])
    return {key: _in_order(value[key], known.get(key), root) for key in keys}
