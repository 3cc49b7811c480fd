"""One reasoning run on the files that a request brings."""

from dataclasses import replace

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Message
from vlm_demo.prompt.files import TRIAL_PIXELS
from vlm_demo.tasks.completing.workspace import Said, Workspace
from vlm_demo.tasks.reasoning.run import ReasonRun
from vlm_demo.tasks.reasoning.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.streams import Cancellation


def new_reasoning(
    space: Workspace, question: Said, options: ReasonOptions, chains: int, given: str | None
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
    attachments = tuple(space.receive(upload) for upload in question.uploads)
    for attachment in attachments:
        if attachment.kind != "pdf":
            space.open(attachment).picture(1, TRIAL_PIXELS)  # a header says nothing of the body
    return new_run(Message("user", text, attachments), options, chains, given)


def finish_reasoning(
    task: ReasonTask,
    space: Workspace,
    run: ReasonRun,
    options: ReasonOptions,
    cancellation: Cancellation,
) -> None:
    """Raises the first failure of any stage, since a program has no use for the rest."""
    for _ in replace(task, chat=space.chat).advance(run, options, cancellation):
        if failure := next((reply.error for reply in run.replies if reply.error), None):
            raise failure
    space.check_wanted()
