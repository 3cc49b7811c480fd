"""A request's model and options, laid over those that the server was started with."""

from dataclasses import replace
from typing import Any

from vlm_demo.api.errors import ApiError, quoted
from vlm_demo.api.shapes import Sampled
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.settings import Settings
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


def options_with(settings: Settings, length_param: str, **sampling: Any) -> ChatOptions:
    """A value of None leaves the server's own."""
    given = {name: value for name, value in sampling.items() if value is not None}
    most = settings.limits.new_tokens
    if (length := given.get("max_tokens", 0)) > most:
        raise ApiError(
            f"{length_param} is {length:,}, over the limit of {most:,} new tokens.", length_param
        )
    defaults = settings.chat_options
    return replace(defaults, sampling=replace(defaults.sampling, **given))


def sampled_options(settings: Settings, body: Sampled, **more: Any) -> ChatOptions:
    return options_with(
        settings,
        "max_completion_tokens" if body.max_completion_tokens else "max_tokens",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(0, body.top_k),
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        **more,
    )


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    """An empty one would end every answer at once, and is what some clients send for none."""
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
