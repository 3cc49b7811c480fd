"""The routes that stand beside the page, and their OpenAPI description."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from vlm_demo.api import replies
from vlm_demo.api.chat import served, start_chat
from vlm_demo.api.endpoint import Endpoint, Intake
from vlm_demo.api.extract import start_extract
from vlm_demo.api.reason import start_reason
from vlm_demo.api.replies import ApiError, ChatCompletion, Model, as_api_error, quoted
from vlm_demo.api.shapes import ChatRequest, ExtractRequest, Json, ReasonRequest, UfoRequest
from vlm_demo.api.ufo import start_either
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.workspace import clear_workspaces

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_FAILURES = {
    "400": "The request cannot be used, or asks for something that is not supported.",
    "404": "The model is not served here.",
    "413": "The body is too large.",
    "429": "The queue is full; see Retry-After.",
    "500": "The model failed.",
}


def api_routes(runtime: Runtime) -> list[BaseRoute]:
    clear_workspaces(runtime.settings.data_dir)
    intake, started = Intake(runtime.settings.limits), int(time.time())

    def models(*names: str) -> list[Model]:
        return [Model(id=name, created=started) for name in names]

    known = [
        _get("/openapi.json", _description),
        _get("/v1/openapi.json", _description),
        _get("/v1/models", lambda: replies.ModelList(data=models(*runtime.served_models))),
        _get("/v1/models/{model:path}", lambda model: models(served(runtime, model))[0]),
        Route("/v1/chat/completions", Endpoint(runtime, intake, start_chat), methods=["POST"]),
        Route("/v1/reason", Endpoint(runtime, intake, start_reason), methods=["POST"]),
        Route("/v1/extract", Endpoint(runtime, intake, start_extract), methods=["POST"]),
        Route("/chat/completions", Endpoint(runtime, intake, start_either), methods=["POST"]),
    ]

    async def refuse(request: Request) -> Response:
        return _no_route(request, known).response()

    # Whatever is left would otherwise be answered by the page, in HTML.
    rest = ("/v1", "/v1/{rest:path}", "/chat/completions")
    return [Route("/health", _health), *known, *(Route(p, refuse, methods=_METHODS) for p in rest)]


async def _health(request: Request) -> Response:
    """Tells a supervisor that the server is up, whatever its models are doing."""
    return JSONResponse(replies.Health().model_dump())


def _get(path: str, answer: Callable[..., object]) -> Route:
    """Off the event loop, since a list of models may have to come from another server."""

    def respond(request: Request) -> Response:
        try:
            return JSONResponse(to_jsonable_python(answer(**request.path_params)))
        except Exception as error:
            return as_api_error(error).response()

    return Route(path, respond)


def _no_route(request: Request, known: list[Route]) -> ApiError:
    path = quoted(request.url.path)
    for route in known:
        if route.matches(request.scope)[1]:
            headers = {"Allow": ", ".join(sorted(route.methods or ()))}
            message = f"{path} takes {headers['Allow']}, not {request.method}."
            return ApiError(message, status=405, code="method_not_allowed", headers=headers)
    return ApiError(f"There is no {path}; see /v1/openapi.json.", status=404, code="unknown_url")


@cache
def _description() -> Json:
    schemas: Json = {}

    def content(shape: Any, mode: Any = "serialization", kind: str = "application/json") -> Json:
        inputs = [(kind, mode, TypeAdapter(shape))]
        links, found = TypeAdapter.json_schemas(inputs, ref_template="#/components/schemas/{model}")
        schemas.update(found["$defs"])
        return {kind: {"schema": links[kind, mode]}}

    def get(summary: str, reply: Any) -> Json:
        success = {"description": "Success.", "content": content(reply)}
        return {"get": {"summary": summary, "responses": {"200": success}}}

    def post(summary: str, body: Any, reply: Json) -> Json:
        responses = {"200": {"description": "The answer.", "content": reply}}
        for status, meaning in _FAILURES.items():
            responses[status] = {"description": meaning, "content": content(replies.ErrorReply)}
        request = {"required": True, "content": content(body, "validation")}
        return {"post": {"summary": summary, "requestBody": request, "responses": responses}}

    stream = content(replies.ChatCompletionChunk | replies.ChunkWithUsage, kind="text/event-stream")
    chat, either = content(ChatCompletion), content(replies.UfoReply | ChatCompletion)
    reasoned, extracted = content(replies.ReasonReply), content(replies.ExtractReply)
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    paths = {
        "/health": get("Say that the server is up", replies.Health),
        "/v1/models": get("List the models", replies.ModelList),
        "/v1/models/{model}": {**get("Show one model", Model), "parameters": [name]},
        "/v1/chat/completions": post("Answer a conversation", ChatRequest, chat | stream),
        "/v1/reason": post("Reason in steps, beside the direct answer", ReasonRequest, reasoned),
        "/v1/extract": post("Read typed fields from a document", ExtractRequest, extracted),
        "/chat/completions": post(
            "Answer UFO's client, or a conversation", UfoRequest | ChatRequest, either | stream
        ),
    }
    about = "An OpenAI-compatible API. A null field counts as not given."
    key = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        # The version is the API's; on a Space, no package is installed to ask.
        "info": {"title": "vlm-demo", "version": "1", "description": about},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": key}},
        "security": [{}, {"key": []}],
    }
