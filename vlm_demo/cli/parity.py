"""`vlm-demo parity`: whether an engine or a server scores an answer as the model itself does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, print_json, printable, tell
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Sampling
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.backends.contract import Backend, Request
    from vlm_demo.diagnostics.parity import Parity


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
        Option(help="Largest gap in log-probabilities. Default: what rounding explains."),
    ] = None,
    against_server: Annotated[
        str | None,
        Option(metavar="URL", help="Check an OpenAI-compatible server against the local model."),
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Check the engine, or a server, against the model itself, token by token.

    The engine answers greedily, the model's own forward pass scores the same tokens, and the
    likeliest tokens' log-probabilities are compared at each step. Exits 1 if a gap is past the
    tolerance. A server is compared with the reference engine, up to the first divergence.

    \b
    Example:
      vlm-demo parity chart.png -q "What does this show?" --dtype float32
    """
    from vlm_demo.diagnostics.parity import ParityTask
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.transcribe.result import TranscribeOptions

    if transcribe == (question is not None):
        raise InputError("Give either --question or --transcribe.")
    settings = _checked(settings, tolerance, against_server)
    greedy = replace(settings.chat_options, sampling=Sampling(settings.max_tokens))
    with Runtime(settings) as runtime, Spinner() as progress:
        if question is not None:
            runtime.chat.check(question, settings.chat_options)
        message, passwords = runtime.files.question(question or "", files, pages, password)

        def request_for(backend: "Backend") -> tuple["Request", Sequence[str]]:
            if transcribe:
                options = TranscribeOptions("model", None, greedy, settings.max_tokens)
                first_request = runtime.transcriber.first_request
                return first_request(message.attachments, options, passwords, backend)
            planning = runtime.chat.planner.plan(backend, [message], greedy, passwords)
            while True:
                try:
                    progress.show(next(planning).text)
                except StopIteration as finished:
                    return finished.value.request, finished.value.notes

        task = ParityTask(runtime, request_for, tolerance, progress.show)
        result = (
            task.against_engine() if against_server is None else task.against_server(against_server)
        )
    _show(result, json)
    if not result.match:
        raise Exit(1)


def _checked(settings: Settings, tolerance: float | None, against_server: str | None) -> Settings:
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise InputError(f"The tolerance must be 0 or more, not {tolerance:g}.")
    unchosen = (settings.engine, settings.required_rounding) == ("auto", "none")
    if against_server is not None and unchosen:
        settings = settings.model_copy(update={"engine": "reference"})
    catalog = Catalog.load(settings.catalog)
    if settings.server is not None or any(catalog.resolve(name).server for name in settings.model):
        raise InputError("Parity needs a local model; give the server as --against-server.")
    return settings


def _show(result: "Parity", json: bool) -> None:
    for note in result.notes:
        tell(note)
    if json:
        print_json(result.as_json())
    else:
        if result.steps:
            Console().print(_table(result))
        print(printable(_verdict(result)))


def _table(result: "Parity") -> Table:
    from vlm_demo.diagnostics.parity import text_of

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("Step", "Token", "Reference", result.side.title(), "Gap", ""):
        table.add_column(heading, justify="left" if heading in ("Token", "") else "right")
    for index, step in enumerate(result.steps):
        ours, theirs = step.reference, step.other
        remarks = ["PAST THE TOLERANCE"] if step.gap > result.tolerance else []
        if not step.same_choice and result.side == "server":
            remarks.append(f"server prefers {text_of(theirs)!r}")
        elif not step.same_choice:
            remarks.append(f"reference prefers {text_of(ours.alternatives[0])!r}")
        figures = (f"{n:.5f}" for n in (ours.logprob, theirs.logprob, step.gap))
        table.add_row(*map(Text, (str(index), repr(text_of(ours)), *figures, "; ".join(remarks))))
    return table


def _verdict(result: "Parity") -> str:
    outcome = "Match" if result.match else f"Mismatch from step {result.first_divergence}"
    if result.max_gap is None:
        verdict = f"{outcome}, by the text alone: the server gives no log-probabilities."
    else:
        same = sum(step.same_choice for step in result.steps)
        verdict = (
            f"{outcome}: the largest gap is {result.max_gap:.2g} and the tolerance"
            f" {result.tolerance:.2g}. The likeliest token is the same at {same} of"
            f" {len(result.steps)} steps."
        )
    answers = result.facts.get("answers", {})
    if len(set(answers.values())) > 1:
        verdict += f"\nReference: {answers['reference']!r}\nServer:    {answers['server']!r}"
    return verdict
