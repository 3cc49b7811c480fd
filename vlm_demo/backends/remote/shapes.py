"""Checks an answer against its JSON schema or pattern, which some servers take and then ignore."""

import json
from contextlib import suppress
from functools import cache

import jsonschema_rs
from llguidance import LLMatcher, LLTokenizer

from vlm_demo.backends.contract import Request
from vlm_demo.backends.grammar import ConstraintError, checked_grammar, read_schema

# The older ones for a list of `items`, and for `exclusiveMinimum: true`.
_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft4Validator,
)


class Shape:
    def __init__(self, request: Request) -> None:
        """Raises `InputError` for a schema or pattern that cannot be used."""
        sampling = request.sampling
        self._grammar = checked_grammar(sampling, opening="", owner=request.owner)
        self._schema = _validator(sampling.json_schema) if sampling.json_schema else None
        self.title = "JSON schema" if sampling.json_schema else "regex"

    def allows(self, text: str, whole: bool) -> bool:
        """An answer that is not `whole` need only have begun well."""
        if self._schema is None:
            return _matches(self._grammar, text, whole)
        # Not by the grammar, which knows one order of keys and one way to escape.
        if not whole:
            any_json = LLMatcher.grammar_from_json_schema("{}")
            return _matches(any_json, text.strip().partition("\\")[0], whole)
        try:
            return self._schema.is_valid(json.loads(text))
        except ValueError:
            return False


def _validator(text: str) -> jsonschema_rs.Validator:
    """Patterns run in linear time, and no reference is fetched: a schema may be a client's."""
    schema = read_schema(text)
    for draft in _DRAFTS:
        with suppress(ValueError):
            patterns = jsonschema_rs.RegexOptions()
            return draft(schema, validate_formats=True, pattern_options=patterns, offline=True)
    raise ConstraintError("The JSON schema cannot be enforced: it follows no one draft.")


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def _matches(grammar: str, text: str, whole: bool) -> bool:
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    consumed = matcher.consume_tokens(list(text.encode(errors="replace")))
    return consumed and (not whole or matcher.is_accepting())
