"""Checks an answer against its JSON schema or pattern, which some servers take and then ignore."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from vlm_demo.backends.constraints.grammar import checked_grammar
from vlm_demo.backends.remote.schema_check import fits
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
        # Not by the grammar, which knows one order of keys and one way to escape.
        if not whole:
            any_json = LLMatcher.grammar_from_json_schema("{}")
            return _matches(any_json, text.strip().partition("\\")[0], whole)
        try:
            value = json.loads(text)
        except ValueError:
            return False
        return fits(value, self._schema)


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def _matches(grammar: str, text: str, whole: bool) -> bool:
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    consumed = matcher.consume_tokens(list(text.encode(errors="replace")))
    return consumed and (not whole or matcher.is_accepting())
