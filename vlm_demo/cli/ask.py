"""`vlm-demo ask`: one question, one answer."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vlm_demo.cli.options import MODEL, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, print_json, printable, tell
from vlm_demo.core.errors import CutPromptError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.imports import lasting
from vlm_demo.core.settings import Settings
from vlm_demo.core.verdict import Verdict

if TYPE_CHECKING:
    from vlm_demo.tasks.reply import ChatEvent, Reply


@with_settings(MODEL)
def ask(
    settings: Settings,
    question: Annotated[str, Option("--question", "-q", help="What to ask.")],
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Images, PDFs and videos.")
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Ask a model about images, PDFs and videos.

    \b
    Example:
      vlm-demo ask report.pdf --pages 2 -q "What is the total?"
    """
    with lasting():
        from vlm_demo.runtime import Runtime
        from vlm_demo.tasks.reply import Reply, as_json, summarise_run

    with Runtime(settings) as runtime, ThreadPoolExecutor() as meanwhile:
        options = settings.chat_options
        runtime.chat.check(question, options)
        message, passwords = runtime.files.question(question, files or [], pages, password)
        runtime.chat.planner.index_ahead(message.attachments, passwords)
        reply = Reply(runtime.pool.default_model())
        if not runtime.pool.is_remote(reply.model) and runtime.pool.status(reply.model).downloaded:
            # Importing the model's libraries keeps only one core busy.
            meanwhile.submit(runtime.chat.read_for_check, message.attachments, passwords)
        action = runtime.begin("")
        events = runtime.chat.answer(reply.model, [message], options, passwords, action)

        def report() -> dict[str, object]:
            engine = runtime.pool.status(reply.model).engine
            return as_json(reply.answer()) | {"engine": "remote" if engine == "server" else engine}

        try:
            _follow(events, reply, echo=not json)
        except VlmDemoError as error:
            # What arrived before the failure is not lost, unless it answers a cut prompt.
            if json and reply.text and not isinstance(error, CutPromptError):
                reply.notes.append(str(error))
                print_json(report() | {"finish_reason": "error"})
            raise
        finally:
            action.cancel()
        reply.notes += runtime.pool.status(reply.model).notes
        reply.notes = list(dict.fromkeys([*reply.notes, *runtime.pool.hardware.notes]))
        for note in reply.notes:
            tell(note)
        if json:
            print_json(report())
        elif reply.done:
            if reply.verdict:
                _tell_verdict(reply.verdict)
            tell(f"{reply.model} · {summarise_run(reply.done)}")


def _tell_verdict(verdict: Verdict) -> None:
    for each in verdict.evidence:
        tell(f"Evidence, page {each.page} of {each.file}: {each.text or 'its picture'}")
    if verdict.second_opinion:
        tell(f"Second opinion, from a text-only reader: {verdict.second_opinion}")
    tell(f"Confidence is {verdict.confidence}. {' '.join(verdict.reasons)}")


def _follow(events: Iterable["ChatEvent"], reply: "Reply", echo: bool) -> None:
    with Spinner() as progress:
        try:
            for event in events:
                shown = len(reply.text)
                reply.apply(event)
                if isinstance(event, Status) and not (echo and shown):
                    progress.show(event.text)
                elif echo and (piece := reply.text[shown:]):
                    progress.hide()
                    print(printable(piece), end="", flush=True)
        finally:
            if echo and reply.text:
                print()
