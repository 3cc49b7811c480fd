"""POST /chat/completions, which takes the request of UFO's LLaVA client as well as OpenAI's."""

import difflib

from vlm_demo.api.bodies import validate
from vlm_demo.api.chat import start_chat
from vlm_demo.api.endpoint import Streamed, Whole
from vlm_demo.api.errors import ApiError
from vlm_demo.api.models import served
from vlm_demo.api.options import options_with, stop_strings
from vlm_demo.api.shapes import Json, UfoRequest
from vlm_demo.api.uploads import Uploads
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.completing.llava_prompt import read_llava_prompt
from vlm_demo.tasks.completing.task import Order, start_completion
from vlm_demo.tasks.streams import Cancellation

_GREEDY_UP_TO = 0.001


def start_either(runtime: Runtime, data: Json, cancellation: Cancellation) -> Whole | Streamed:
    if "messages" in data or not data.keys() & {"prompt", "image"}:
        return start_chat(runtime, data, cancellation)
    body, settings = validate(UfoRequest, data), runtime.settings
    model = _model_for(runtime, body.model)
    if len(body.prompt) > (most := settings.limits.message_chars):
        message = f"prompt has {len(body.prompt):,} characters, over the limit of {most:,}."
        raise ApiError(message, "prompt")
    is_greedy = body.temperature is not None and body.temperature <= _GREEDY_UP_TO
    options = options_with(
        settings,
        "max_new_tokens",
        max_tokens=body.max_new_tokens,
        temperature=0.0 if is_greedy else body.temperature,
        top_p=body.top_p,
        stop=stop_strings(body.stop),
    )
    picture = Uploads(settings, cancellation).encoded("The image", body.image, "image")
    order = Order(model, read_llava_prompt(body.prompt, picture), options)
    steps = start_completion(runtime.chat, settings.data_dir, order, cancellation).steps
    return Whole(lambda: {"text": "".join(s.text for batch in steps for s in batch).strip()})


def _model_for(runtime: Runtime, name: str | None) -> str:
    """UFO picks its client and its template by the name, so that is seldom one of ours."""
    if name is None:
        return runtime.pool.default_model()
    if name in runtime.served_models or "llava" not in name.lower():
        return served(runtime, name)
    llavas = [each for each in runtime.served_models if "llava" in each.lower()]
    llavas = llavas or [
        each for each in runtime.settings.model if "LLaVA" in runtime.pool.backend(each).spec.family
    ]
    nearest = difflib.get_close_matches(name[:200].lower(), llavas, n=1, cutoff=0)
    return nearest[0] if nearest else runtime.pool.default_model()
