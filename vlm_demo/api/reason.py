"""POST /v1/reason."""

from contextlib import ExitStack
from dataclasses import replace

from vlm_demo.api.chat import sampled_options, served
from vlm_demo.api.endpoint import Work
from vlm_demo.api.shapes import Json, ReasonRequest
from vlm_demo.api.uploads import Uploads
from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Message
from vlm_demo.prompt.files import TRIAL_PIXELS
from vlm_demo.prompt.verbatim import Said
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reason.report import reason_record
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.task import ReasonOptions, new_run
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload, Workspace


def start_reason(runtime: Runtime, data: Json, action: Action) -> Work:
    body, settings = ReasonRequest.checked(data), runtime.settings
    model = runtime.pool.default_model() if body.model is None else served(runtime, body.model)
    summary_model = settings.summary_model or model
    if body.summary_model not in (None, summary_model):
        summary_model = served(runtime, body.summary_model or "", "summary_model")
    uploads = Uploads(settings, action)
    question, chat = uploads.question(body.messages, sampled_options(settings, body))
    if any(uploads.details):
        chat = uploads.with_detail(chat, runtime.pool.backend(model).spec.default_detail)
    with ExitStack() as stack:
        space = stack.enter_context(Workspace(runtime.chat, settings.data_dir, action))
        options = ReasonOptions(model, summary_model, chat, runtime.prompts, space.passwords)
        run = _new_reasoning(space, question, options, body.chains, body.chain)
        files = stack.pop_all()  # every stage reads them

    def finish() -> Json:
        """Raises the first failure of any stage, since a program has no use for the rest."""
        with files:
            for _ in replace(runtime.reason, chat=space.chat).advance(run, options, action):
                if failure := next((reply.error for reply in run.replies if reply.error), None):
                    raise failure
            space.check_wanted()
        return reason_record(run).data

    return finish


def _new_reasoning(
    space: Workspace, question: Said[Upload], options: ReasonOptions, chains: int, given: str | None
) -> ReasonRun:
    limits, text = space.chat.limits, "\n".join(question.texts)
    space.check([question])
    space.chat.check(text, options.chat)
    if given is not None and chains > 1:
        raise InputError("chain supplies the one chain, so it cannot go with chains.")
    if chains > limits.samples:
        raise InputError(f"{chains} chains is over the limit of {limits.samples} samples.")
    if given is not None and len(given) > limits.message_chars:
        raise InputError(
            f"The chain has {len(given):,} characters, over the limit of {limits.message_chars:,}."
        )
    attachments = tuple(space.receive(upload) for upload in question.files)
    for attachment in attachments:
        if attachment.kind != "pdf":
            space.open(attachment).picture(1, TRIAL_PIXELS)  # a header says nothing of the body
    return new_run(Message("user", text, attachments), options, chains, given)
