"""POST /v1/reason."""

from contextlib import ExitStack
from dataclasses import replace

from vlm_demo.api.bodies import validate
from vlm_demo.api.endpoint import Whole
from vlm_demo.api.errors import ApiError
from vlm_demo.api.models import served
from vlm_demo.api.options import sampled_options
from vlm_demo.api.shapes import Json, ReasonRequest
from vlm_demo.api.uploads import Uploads
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.completing.reasoning import finish_reasoning, new_reasoning
from vlm_demo.tasks.completing.task import highest_detail
from vlm_demo.tasks.completing.workspace import workspace
from vlm_demo.tasks.reasoning.report import reason_record
from vlm_demo.tasks.reasoning.task import ReasonOptions
from vlm_demo.tasks.streams import Cancellation


def start_reason(runtime: Runtime, data: Json, cancellation: Cancellation) -> Whole:
    body, settings = validate(ReasonRequest, data), runtime.settings
    model = runtime.pool.default_model() if body.model is None else served(runtime, body.model)
    summary_model = settings.summary_model or model
    if body.summary_model not in (None, summary_model):
        summary_model = served(runtime, body.summary_model or "", "summary_model")
    uploads = Uploads(settings, cancellation)
    *system, question = uploads.messages(body.messages)
    if question.role != "user" or [(m.role, m.uploads) for m in system] not in (
        [],
        [("system", [])],
    ):
        message = "messages must hold one user message, after at most one system message of text."
        raise ApiError(message, "messages")
    chat = sampled_options(settings, body)
    if system:
        chat = replace(chat, system="\n".join(system[0].texts))
    if any(uploads.details):
        default = chat.detail or runtime.pool.backend(model).spec.default_detail
        chat = replace(chat, detail=highest_detail(uploads.details, default))
    with ExitStack() as stack:
        space = stack.enter_context(workspace(runtime.chat, settings.data_dir, cancellation))
        options = ReasonOptions(model, summary_model, chat, runtime.prompts, space.passwords)
        run = new_reasoning(space, question, options, body.chains, body.chain)
        files = stack.pop_all()  # every stage reads them

    def finish() -> Json:
        with files:
            finish_reasoning(runtime.reason, space, run, options, cancellation)
        return reason_record(run).data

    return Whole(finish)
