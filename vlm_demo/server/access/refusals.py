"""Why a request is turned away, in the shape that its client can show."""

from starlette.responses import JSONResponse, PlainTextResponse, Response

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
PAUSE_S = 60  # after too many wrong tries
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(PAUSE_S)}}


class RefusedError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def for_api(self) -> Response:
        """OpenAI's shape."""
        kind = _KINDS.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return JSONResponse({"error": error}, self.status, _HEADERS.get(self.status))

    def for_page(self, is_upload: bool) -> Response:
        """Gradio's script shows an upload's answer as it is, and elsewhere reads either name."""
        if is_upload:
            return PlainTextResponse(str(self), self.status)
        return JSONResponse({"error": str(self), "detail": str(self)}, self.status)
