"""`vlm-demo parity`: whether the fast engine or a server scores an answer as the reference does."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Progress, print_json, printable, tell
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Token
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.diagnostics.parity import Parity, RequestFor
    from vlm_demo.diagnostics.server_parity import ServerParity

# The reference's token, the other side's, their gap, and what the other side would rather write.
_Row = tuple[Token, Token, float, Token | None]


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
    against_server: Annotated[
        str | None,
        Option(metavar="URL", help="Check an OpenAI-compatible server against the local model."),
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Check the fast engine, or a server, against the reference, token by token.

    The reference answers greedily, the engine is fed the same tokens, and the top five
    log-probabilities are compared at each step. Exits 1 if a gap is past the tolerance. A server
    cannot be fed tokens, so it is compared only up to the first divergence.

    \b
    Example:
      vlm-demo parity chart.png -q "What does this show?" --dtype float32
    """
    from vlm_demo.backends.local.pool import ModelPool
    from vlm_demo.backends.remote import RemoteModels
    from vlm_demo.diagnostics.parity import ParityTask
    from vlm_demo.diagnostics.server_parity import ServerParityTask
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.transcribe.result import TranscribeOptions

    if transcribe == (question is not None):
        raise InputError("Give either --question or --transcribe.")
    if against_server is not None and (settings.engine, settings.quantize) == ("auto", "none"):
        settings = settings.model_copy(update={"engine": "reference"})
    if settings.server is not None or _names_a_remote_model(settings):
        raise InputError("Parity needs a local model; give the server as --against-server.")
    result: Parity | ServerParity
    with Runtime(settings) as runtime, Progress() as progress:
        if question is not None:
            runtime.chat.check(question, settings.chat_options)
        message, passwords = runtime.files.question(question or "", files, pages, password)
        task = ParityTask(partial(ModelPool, runtime.catalog), runtime.chat.planner, progress.show)
        request_for: RequestFor = partial(task.plan, message, settings, passwords)
        if transcribe:
            options = TranscribeOptions("model", None, settings.chat_options, settings.max_tokens)
            request_for = partial(
                runtime.transcriber.first_request,
                message.attachments,
                options,
                passwords,
            )
        if against_server is None:
            result = task.compare(settings, request_for, tolerance)
        else:
            servers = RemoteModels(runtime.catalog, against_server, settings.limits)
            action = runtime.begin("")
            try:
                checker = ServerParityTask(runtime.pool, servers, action, progress.show)
                result = checker.compare(request_for, tolerance)
            finally:
                action.cancel()
    _show(result, json)
    if not result.match:
        raise Exit(1)


def _names_a_remote_model(settings: Settings) -> bool:
    return any(Catalog.load(settings.catalog).resolve(name).server for name in settings.model)


def _show(result: "Parity | ServerParity", json: bool) -> None:
    from vlm_demo.diagnostics import parity, server_parity

    for note in result.notes:
        tell(note)
    rows: list[_Row]
    if isinstance(result, parity.Parity):
        side, document, verdict = "Engine", parity.as_json(result), _verdict(result)
        rows = [
            (s.reference, s.engine, s.gap, None if s.same_choice else s.engine.alternatives[0])
            for s in result.steps
        ]
    else:
        side, document, verdict = "Server", server_parity.as_json(result), _server_verdict(result)
        rows = [
            (s.reference, s.server, s.gap, None if s.same_choice else s.server)
            for s in result.steps
        ]
    if json:
        print_json(document)
        return
    if rows:
        Console().print(_table(side, result.tolerance, rows))
    print(printable(verdict))


def _table(other_side: str, tolerance: float, rows: list[_Row]) -> Table:
    from vlm_demo.diagnostics.parity import text_of

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("Step", "Token", "Reference", other_side, "Top-five gap", ""):
        table.add_column(heading, justify="left" if heading in ("Token", "") else "right")
    for index, (reference, other, gap, preferred) in enumerate(rows):
        remarks = ["PAST THE TOLERANCE"] if gap > tolerance else []
        if preferred:
            remarks.append(f"{other_side.lower()} prefers {text_of(preferred)!r}")
        figures = (f"{n:.5f}" for n in (reference.logprob, other.logprob, gap))
        cells = (str(index), repr(text_of(reference)), *figures, "; ".join(remarks))
        table.add_row(*map(Text, cells))
    return table


def _server_verdict(result: "ServerParity") -> str:
    outcome = "Match" if result.match else f"Mismatch from step {result.first_divergence}"
    ours, theirs = result.answers
    texts = "" if ours == theirs else f"\nReference: {ours!r}\nServer:    {theirs!r}"
    if result.max_gap is None:
        return f"{outcome}, by the text alone: the server gives no log-probabilities.{texts}"
    return (
        f"{outcome}: the largest gap over {len(result.steps)} steps is {result.max_gap:.2g} and"
        f" the tolerance {result.tolerance:g}.{texts}"
    )


def _verdict(result: "Parity") -> str:
    outcome = "Match" if result.match else f"Mismatch from step {result.first_divergence}"
    weights = result.dtype + ("" if result.quantize == "none" else f" with {result.quantize}")
    same = sum(step.same_choice for step in result.steps)
    return (
        f"{outcome}: the largest gap is {result.max_gap:.2g} and the tolerance"
        f" {result.tolerance:g} ({weights}). The likeliest token is the same at {same} of"
        f" {len(result.steps)} steps."
    )
