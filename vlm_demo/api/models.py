"""The models that a client may choose among."""

from typing import Any

from vlm_demo.api.errors import ApiError, quoted
from vlm_demo.runtime import Runtime


def served(runtime: Runtime, name: str, param: str = "model") -> str:
    """Any other name is refused, so that no client can load a folder or start a download."""
    if name not in runtime.served_models:
        raise ApiError(
            f"The model {quoted(name)} is not served here; /v1/models lists those that are.",
            param,
            status=404,
            code="model_not_found",
        )
    return name


def model_json(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "vlm-demo"}
