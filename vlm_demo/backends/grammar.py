"""Turns a request's schema or regular expression into a grammar that is safe to compile."""

import json
import re
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import regex_to_lark

from vlm_demo.core.errors import BusyError, InputError, ModelError, first_line
from vlm_demo.core.options import Sampling

# Between two JSON tokens: room to indent, but none for a weak model to pad for ever.
_WHITESPACE = r" |\n[ \t]{0,24}"
_TRIAL = Path(__file__).with_name("grammar_trial.py")
_TRIAL_TIMEOUT_S = 20
_trials = threading.BoundedSemaphore(4)

_TOO_COMPLEX = "it is too complex; simplify it"
_PLAIN_WORDS = {
    "NoExtension": "no answer can match it",
    "oneOf": "the choices of a oneOf may overlap; use anyOf",
    "lexer error: too many": _TOO_COMPLEX,
    "recursion limit": "it is nested too deeply",
    "Parser Error: token": "it needs a character that this model cannot write",
}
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


def checked_grammar(sampling: Sampling, opening: str, owner: str = "") -> str:
    """In llguidance's Lark syntax. The model writes `opening` before the answer itself."""
    if sampling.json_schema:
        options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
        answer = f"%json {json.dumps(read_schema(sampling.json_schema) | options)}"
    else:
        answer = f"/{_lark_regex(sampling.regex)}/"
    grammar = f"start: {json.dumps(opening) if opening else ''} answer\nanswer: {answer}"
    if fault := _try(grammar, owner):
        raise ConstraintError(f"{subject(sampling)} cannot be enforced: {fault}.")
    return grammar


def subject(sampling: Sampling) -> str:
    return "The JSON schema" if sampling.json_schema else "The regex"


def cause(message: str) -> str:
    """The part of llguidance's error that speaks of the user's text and not of our grammar."""
    if found := re.search(r"^error: (.+)", message, re.MULTILINE):
        return found[1]
    line = message.strip().partition("\n")[0]
    line = re.sub(r"^at \d+\(\d+\): ", "", line)
    line = re.sub(r'^failed to (compile JSON schema|parse "%json"): | at line 1 .*', "", line)
    line = re.sub(r'^invalid regex ".*" \(in regex\): ', "", line)
    plain = (words for start, words in _PLAIN_WORDS.items() if line.startswith(start))
    return next(plain, line[:300].rstrip("."))


def _lark_regex(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise ConstraintError("The regex cannot be enforced: it ends in half an escape.")
    try:
        return regex_to_lark(regex, "d")  # \d is 0 to 9, not every script's digits
    except UnicodeError:
        raise ConstraintError("The regex cannot be enforced: it is not valid Unicode.") from None


@lru_cache(maxsize=128)
def _try(grammar: str, _owner: str) -> str:
    """What is wrong with it, if anything. Kept by owner, or speed would tell of another's."""
    try:
        with _trials:
            trial = subprocess.run(
                [sys.executable, "-P", _TRIAL],
                input=grammar.encode(),
                capture_output=True,
                timeout=_TRIAL_TIMEOUT_S,
            )
    except subprocess.TimeoutExpired:
        raise BusyError(
            "Checking the schema or regex took too long; simplify it or try again."
        ) from None
    except OSError as error:
        raise ModelError(f"The schema or regex was not checked: {first_line(error)}.") from error
    if trial.returncode == 1:  # a Python error, where a limit would have killed it
        reason = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"The schema or regex was not checked: {reason[:300]}.")
    return _TOO_COMPLEX if trial.returncode else cause(trial.stdout.decode())


class ConstraintError(InputError):
    """The JSON schema or the regex cannot be enforced."""


def read_schema(text: str) -> dict[str, Any]:
    """Without its annotations. Refuses the keywords that llguidance would pass over in silence."""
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
