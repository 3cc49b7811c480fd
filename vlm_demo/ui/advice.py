"""Messages as a visitor should read them, who can run no command and set no option."""

import logging
import re
from functools import lru_cache

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.tasks.reply import Reply

_OPERATORS_OWN = re.compile(
    r"""`(?:hf|git|pip|vllm|vlm-demo)\s  # a command
    | (?<!\S)(?:--[a-z-]++|(?:HF|VLM_DEMO)_[A-Z_]++)(?!\.?\w)  # an option or a variable, not a file
    """,
    re.VERBOSE,
)
_LAST_BREAK = re.compile(r"(.+)(?:[:;.] | \()", re.DOTALL)
_QUOTED_CODE = re.compile(r"`+([^`]+)`+")
_ASK = "Ask whoever runs this server: its log has the details."
_log = logging.getLogger(__name__)


def problem_for_visitor(message: str) -> str:
    cause = _cause_alone(message)
    return _quoted(message) if cause is None else f"{cause or 'That did not work.'} {_ASK}"


def note_for_visitor(note: str) -> str:
    """Empty if the whole note is for the operator."""
    cause = _cause_alone(note)
    return _quoted(note) if cause is None else cause


def reword(reply: Reply) -> None:
    """So that saved work and downloads say what the page does."""
    reply.notes = list(filter(None, map(note_for_visitor, reply.notes)))
    reply.error = reply.error and VlmDemoError(problem_for_visitor(str(reply.error)))


def _cause_alone(message: str) -> str | None:
    """The clauses before the first that is for the operator, or None if there is no such clause."""
    if not (advice := _OPERATORS_OWN.search(message)):
        return None
    _tell_operator(message)
    cause = _LAST_BREAK.match(message, endpos=advice.start())
    if not cause:
        return ""
    text = cause[1]
    if text.rfind("(") > text.rfind(")"):
        text = text[: text.rfind("(")].rstrip()
    return _quoted(f"{text}.")


@lru_cache(maxsize=256)  # once, however often it is redrawn
def _tell_operator(message: str) -> None:
    _log.warning("%s", message)


def _quoted(message: str) -> str:
    """Libraries write their errors in Markdown."""
    return _QUOTED_CODE.sub(r"“\1”", message)
