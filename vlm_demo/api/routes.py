"""Gathers the routes that stand beside the page."""

import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from vlm_demo.api.bodies import Intake
from vlm_demo.api.chat import start_chat
from vlm_demo.api.description import openapi
from vlm_demo.api.endpoint import Endpoint, Start
from vlm_demo.api.errors import ApiError, as_api_error, quoted
from vlm_demo.api.options import served
from vlm_demo.api.reason import start_reason
from vlm_demo.api.shapes import Json
from vlm_demo.api.ufo import start_either
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.workspace import clear_workspaces

_POSTED: dict[str, Start] = {
    "/v1/chat/completions": start_chat,
    "/v1/reason": start_reason,
    "/chat/completions": start_either,
}
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def api_routes(runtime: Runtime) -> list[BaseRoute]:
    clear_workspaces(runtime.settings.data_dir)
    intake, started = Intake(runtime.settings.limits), int(time.time())

    def list_models(request: Request) -> Json:
        models = [_model_json(name, started) for name in runtime.served_models]
        return {"object": "list", "data": models}

    def show_model(request: Request) -> Json:
        return _model_json(served(runtime, request.path_params["model"]), started)

    def describe(request: Request) -> Json:
        return openapi()

    known = [
        _get("/openapi.json", describe),
        _get("/v1/openapi.json", describe),
        _get("/v1/models", list_models),
        _get("/v1/models/{model:path}", show_model),
        *(
            Route(path, Endpoint(runtime, intake, start), methods=["POST"], name=start.__name__)
            for path, start in _POSTED.items()
        ),
    ]

    async def refuse(request: Request) -> Response:
        return _no_route(request, known).response()

    # Whatever is left would otherwise be answered by the page, in HTML.
    rest = [
        Route(p, refuse, methods=_METHODS) for p in ("/v1", "/v1/{rest:path}", "/chat/completions")
    ]
    return [Route("/health", _health), *known, *rest]


async def _health(request: Request) -> Response:
    """Tells a supervisor that the server is up, whatever its models are doing."""
    return JSONResponse({"status": "ok"})


def _model_json(name: str, created: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "vlm-demo"}


def _get(path: str, answer: Callable[[Request], Json]) -> Route:
    """Off the event loop, since a list of models may have to come from another server."""

    def respond(request: Request) -> Response:
        try:
            return JSONResponse(answer(request))
        except Exception as error:
            return as_api_error(error).response()

    return Route(path, respond, name=answer.__name__)


def _no_route(request: Request, known: list[Route]) -> ApiError:
    path = quoted(request.url.path)
    for route in known:
        if route.matches(request.scope)[1]:
            allowed = ", ".join(sorted(route.methods or ()))
            message = f"{path} takes {allowed}, not {request.method}."
            return ApiError(
                message, status=405, code="method_not_allowed", headers={"Allow": allowed}
            )
    return ApiError(f"There is no {path}; see /v1/openapi.json.", status=404, code="unknown_url")
