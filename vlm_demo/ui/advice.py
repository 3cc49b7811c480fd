"""Messages as a visitor should read them, who can run no command and set no option.

That holds on loopback too, where a proxy or a tunnel may be bringing the visitors.
"""

import logging
import re
from functools import lru_cache

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.tasks.reply import Reply

_OUTSIDE_A_FILE_NAME = r"(?![^:;.]*\.\w)"  # no extension follows in this clause
_OPERATORS_OWN = re.compile(
    r"(?<!\S)(?:`(?:apt-get|git|hf|pip|vllm|vlm-demo) [^`]+`|--[a-z]|(?:HF|VLM_DEMO)_[A-Z])"
    + _OUTSIDE_A_FILE_NAME
)
_QUOTED_CODE = re.compile(r"`++([^`]+)`++" + _OUTSIDE_A_FILE_NAME)
_BREAK = re.compile(r"[:;.] | \(")
_WHERE = "Whoever runs this server will find what to do in its terminal or log."
_log = logging.getLogger(__name__)


def for_visitor(message: str) -> str:
    """From the first clause that is for the operator, it goes to the log alone.

    The opening clause always stays, since it gives the cause.
    """
    breaks = [found.start() for found in _BREAK.finditer(message)]
    if breaks and (advice := _OPERATORS_OWN.search(message, breaks[0])):
        _tell_operator(message)
        cause = message[: max(at for at in breaks if at < advice.start())]
        if cause.rfind("(") > cause.rfind(")"):
            cause = cause[: cause.rfind("(")].rstrip()
        message = f"{cause}. {_WHERE}"
    return _QUOTED_CODE.sub(r"“\1”", message)  # libraries write their errors in Markdown


def reword(reply: Reply) -> None:
    """So that saved work and downloads say what the page does."""
    reply.notes = list(map(for_visitor, reply.notes))
    reply.error = reply.error and VlmDemoError(for_visitor(str(reply.error)))


@lru_cache(maxsize=256)  # once, however often it is redrawn
def _tell_operator(message: str) -> None:
    _log.warning("%s", message)
