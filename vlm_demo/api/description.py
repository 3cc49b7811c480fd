"""The OpenAPI description. Requests come from the classes that check them."""

from functools import cache
from typing import Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from vlm_demo.api.shapes import ChatRequest, Json, ReasonRequest, UfoRequest

Finish = Literal["stop", "length"]
_NOTES = "What was sampled, repaired or left unread in a file; absent if nothing was."
_FAILURES = {
    "400": "The request cannot be used, or asks for something that is not supported.",
    "404": "The model is not served here.",
    "413": "The body is too large.",
    "429": "The queue is full; see Retry-After.",
    "500": "The model failed.",
}


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Alternative(BaseModel):
    token: str
    logprob: float = Field(description="Before temperature, penalties and any schema.")
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None


class Answer(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None


class Choice(BaseModel):
    index: int
    message: Answer
    logprobs: Logprobs | None
    finish_reason: Finish


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Reply(BaseModel):
    id: str
    created: int
    model: str
    notes: list[str] = Field([], description=_NOTES)


class ChatCompletion(_Reply):
    object: Literal["chat.completion"]
    choices: list[Choice]
    usage: Usage


class Delta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None


class ChunkChoice(BaseModel):
    index: int
    delta: Delta
    logprobs: Logprobs | None
    finish_reason: Finish | None


class ChatCompletionChunk(_Reply):
    """The data of each server-sent event, until `[DONE]`. A failure arrives as an ErrorReply."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Usage | None = None


class Step(BaseModel):
    title: str
    content: str
    problems: list[str]


class Chain(BaseModel):
    steps: list[Step]
    answer: str


class ReasonReply(BaseModel):
    """The JSON of `vlm-demo reason --json`, which has further fields."""

    direct: str
    chains: list[Chain]
    summary: str
    answer: str
    agree: bool | None
    notes: list[str]


class UfoReply(BaseModel):
    text: str


class Health(BaseModel):
    status: str


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


@cache
def openapi() -> Json:
    shapes: list[type[BaseModel]] = [ChatRequest, ReasonRequest, UfoRequest, ModelList, Health]
    shapes += [ChatCompletion, ChatCompletionChunk, ReasonReply, UfoReply, ErrorReply]
    _, schemas = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template="#/components/schemas/{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "vlm-demo",
            "version": "1",  # of the API; on a Space, no package is installed to ask
            "description": "An OpenAI-compatible API. A null field counts as not given.",
        },
        "paths": _paths(),
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }


def _paths() -> Json:
    stream = _content(ChatCompletionChunk, kind="text/event-stream")
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    return {
        "/health": _get("Say that the server is up", Health),
        "/v1/models": _get("List the models", ModelList),
        "/v1/models/{model}": {**_get("Show one model", Model), "parameters": [name]},
        "/v1/chat/completions": _post(
            "Answer a conversation", _content(ChatRequest), _content(ChatCompletion) | stream
        ),
        "/v1/reason": _post(
            "Reason step by step, beside the direct answer",
            _content(ReasonRequest),
            _content(ReasonReply),
        ),
        "/chat/completions": _post(
            "Answer UFO's LLaVA client, or a conversation",
            _content(UfoRequest, ChatRequest),
            _content(UfoReply, ChatCompletion) | stream,
        ),
    }


def _content(*shapes: type[BaseModel], kind: str = "application/json") -> Json:
    links = [{"$ref": f"#/components/schemas/{shape.__name__}"} for shape in shapes]
    return {kind: {"schema": links[0] if len(links) == 1 else {"oneOf": links}}}


def _get(summary: str, reply: type[BaseModel]) -> Json:
    success = {"description": "Success.", "content": _content(reply)}
    return {"get": {"summary": summary, "responses": {"200": success}}}


def _post(summary: str, body: Json, reply: Json) -> Json:
    responses = {"200": {"description": "The answer.", "content": reply}}
    for status, meaning in _FAILURES.items():
        responses[status] = {"description": meaning, "content": _content(ErrorReply)}
    request = {"required": True, "content": body}
    return {"post": {"summary": summary, "requestBody": request, "responses": responses}}
