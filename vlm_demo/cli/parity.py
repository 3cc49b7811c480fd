"""`vlm-demo parity`: proof that the fast engine scores an answer as the reference does."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Progress, print_json, tell
from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import Message
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.tasks.parity import Parity


@with_settings(MODEL)
def parity(
    settings: Settings,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Images, PDFs and videos.")],
    question: Annotated[str | None, Option("--question", "-q", help="What to ask.")] = None,
    transcribe: Annotated[
        bool, Option("--transcribe", help="Ask for a transcription of one page instead.")
    ] = False,
    tolerance: Annotated[
        float | None,
        Option(help="Largest gap in a log-probability. Default: suits the dtype and --quantize."),
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Check the fast engine against the reference, token by token.

    The reference answers greedily, the engine is fed the same tokens, and the top five
    log-probabilities are compared at each step. Exits 1 if a gap is past the tolerance.

    \b
    Example:
      vlm-demo parity chart.png -q "What does this show?" --dtype float32
    """
    from vlm_demo.backends.pool import ModelPool
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.chat import Conversation
    from vlm_demo.tasks.parity import ParityTask, as_json
    from vlm_demo.tasks.transcribing.result import TranscribeOptions

    if transcribe == (question is not None):
        raise InputError("Give either --question or --transcribe.")
    with Runtime(settings) as runtime, Progress() as progress:
        if question is not None:
            runtime.chat.check(question, settings.chat_options)
        message = Message("user", question or "", runtime.files.attach_all(files, pages, password))
        conversation = Conversation()
        conversation.remember_password(message.attachments, password)
        task = ParityTask(partial(ModelPool, runtime.catalog), runtime.chat.planner, progress.show)
        if transcribe:
            options = TranscribeOptions("model", None, settings.chat_options, settings.max_tokens)
            request_for = partial(
                runtime.transcriber.first_request,
                message.attachments,
                options,
                conversation.passwords,
            )
            result = task.compare(settings, request_for, tolerance)
        else:
            result = task.run(settings, message, conversation.passwords, tolerance)
    for note in result.notes:
        tell(note)
    if json:
        print_json(as_json(result))
    else:
        Console().print(_table(result))
        print(_verdict(result))
    if not result.match:
        raise Exit(1)


def _table(result: "Parity") -> Table:
    from vlm_demo.tasks.parity import text_of

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("Step", "Token", "Reference", "Engine", "Top-five gap", ""):
        table.add_column(heading, justify="left" if heading in ("Token", "") else "right")
    for index, step in enumerate(result.steps):
        remarks = ["PAST THE TOLERANCE"] if step.gap > result.tolerance else []
        if not step.same_choice:
            remarks.append(f"engine prefers {text_of(step.engine.alternatives[0])!r}")
        figures = (f"{n:.5f}" for n in (step.reference.logprob, step.engine.logprob, step.gap))
        cells = (str(index), repr(text_of(step.reference)), *figures, "; ".join(remarks))
        table.add_row(*map(Text, cells))
    return table


def _verdict(result: "Parity") -> str:
    outcome = "Match" if result.match else f"Mismatch from step {result.first_divergence}"
    weights = result.dtype + ("" if result.quantize == "none" else f" with {result.quantize}")
    same = sum(step.same_choice for step in result.steps)
    return (
        f"{outcome}: the largest gap is {result.max_gap:.2g} and the tolerance"
        f" {result.tolerance:g} ({weights}). The likeliest token is the same at {same} of"
        f" {len(result.steps)} steps."
    )
