"""What the routes give, failures too. These classes both build a reply and describe it."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse

from vlm_demo.core.errors import BusyError, InputError, ModelError, TooLongError, VlmDemoError
from vlm_demo.core.verdict import Confidence
from vlm_demo.tasks.workspace import Cancelled

Finish = Literal["stop", "length"]
_RETRY_AFTER_S = 2
_NOTES = "What was sampled, repaired or left unread in a file; absent if nothing was."
_log = logging.getLogger(__name__)


class Output(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)


class Model(Output):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "vlm-demo"


class ModelList(Output):
    object: Literal["list"] = "list"
    data: list[Model]


class Alternative(Output):
    token: str
    logprob: float = Field(description="Before temperature, penalties and any schema.")
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(Output):
    content: list[TokenLogprob]
    refusal: None = None


class Answer(Output):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


def _optional(description: str) -> Any:
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Page(Output):
    file: str
    page: int


class Evidence(Page):
    box: list[float] = Field(description="Left, top, right, bottom, in fractions of the page.")
    text: str


class Sources(Output):
    """What an answer rests on. All but `notes` are only for one about a document."""

    notes: list[str] = Field(default=[], description=_NOTES, exclude_if=lambda notes: not notes)
    pages: list[Page] | None = _optional("Those that were read.")
    evidence: list[Evidence] | None = _optional("Where the answer stands, the best first.")
    confidence: Confidence | None = _optional("Absent if there was no writing to check against.")
    reasons: list[str] | None = _optional("For the confidence.")
    second_opinion: str | None = _optional("A small text reader's answer, not the model's.")


class Choice(Sources):
    """It has sources of its own if `n` is above 1."""

    index: int
    message: Answer
    logprobs: Logprobs | None
    finish_reason: Finish


class ChunkChoice(Output):
    index: int
    delta: dict[Literal["role", "content"], str] = {}
    logprobs: Logprobs | None = None
    finish_reason: Finish | None = None


class Usage(Output):
    """Never the cached tokens, which would hint at what other people have asked."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, read: int, wrote: int) -> Self:
        return cls(prompt_tokens=read, completion_tokens=wrote, total_tokens=read + wrote)


class _Completion(Sources):
    id: str
    created: int
    model: str


class ChatCompletion(_Completion):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[Choice]
    usage: Usage


class ChatCompletionChunk(_Completion):
    """The data of each server-sent event, until `[DONE]`. A failure arrives as an ErrorReply."""

    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChunkChoice]


class ChunkWithUsage(ChatCompletionChunk):
    """With `include_usage`. Only the last has it."""

    usage: Usage | None = None


class Step(Output):
    title: str
    content: str
    problems: list[str]


class Chain(Output):
    steps: list[Step]
    answer: str


class ReasonReply(Output):
    """The JSON of `vlm-demo reason --json`, which has further fields."""

    direct: str
    chains: list[Chain]
    summary: str
    answer: str
    agree: bool | None
    notes: list[str]


class Detail(Output):
    model_config = ConfigDict(extra="allow")

    value: Any = Field(description="Normalised, or null if the document does not have it.")
    text: str | None = Field(description="As printed.")
    page: int | None
    box: list[float] | None
    confidence: Confidence


class ExtractReply(Output):
    model: str
    values: dict[str, Any] = Field(description="In the shape of the schema.")
    details: dict[str, Detail]
    pages: list[Page]
    notes: list[str]
    usage: Usage


class UfoReply(Output):
    text: str


class Health(Output):
    status: str = "ok"


class Error(Output):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Output):
    error: Error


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
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.reply = ErrorReply(error=Error(message=message, type=kind, param=param, code=code))
        self._status, self._headers = status, headers

    def response(self) -> JSONResponse:
        return JSONResponse(self.reply.model_dump(), self._status, self._headers)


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
