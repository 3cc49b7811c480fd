"""Every failure, in OpenAI's shape and with its status."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from vlm_demo.core.errors import BusyError, InputError, ModelError, TooLongError, VlmDemoError
from vlm_demo.tasks.workspace import Cancelled

_RETRY_AFTER_S = 2
_log = logging.getLogger(__name__)


class ApiError(VlmDemoError):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.as_json(), self.status, self.headers)


def as_api_error(error: BaseException) -> ApiError:
    message = str(error)
    match error:
        case ApiError():
            return error
        case BusyError():
            headers = {"Retry-After": str(_RETRY_AFTER_S)}
            return ApiError(message, status=429, code="rate_limit_exceeded", headers=headers)
        case TooLongError():
            return ApiError(message, "messages", code="context_length_exceeded")
        case Cancelled():
            return ApiError(message, status=503)
        # A model that cannot be used is the operator's fault: clients only pick from a list.
        case InputError() if not isinstance(error, ModelError):
            return ApiError(message)
        case VlmDemoError():
            return ApiError(message, status=500)
    # Without the exception's own text, which may quote a prompt.
    trace = "".join(traceback.format_tb(error.__traceback__))
    _log.error("An API request failed with %s:\n%s", type(error).__name__, trace)
    return ApiError("Something went wrong on the server; its log says where.", status=500)


def quoted(text: str) -> str:
    """A client's own word, short enough for a message."""
    return repr(text if len(text) <= 80 else f"{text[:80]}…")
