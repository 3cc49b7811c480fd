"""Gathers the routes that stand beside the page."""

from starlette.routing import BaseRoute

from vlm_demo.api import health
from vlm_demo.runtime import Runtime


def api_routes(runtime: Runtime) -> list[BaseRoute]:
    return list(health.router.routes)
