"""`vlm-demo reason`: a direct answer, a chain of steps, and the chain's summary."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_demo.cli.options import MODEL, REASON, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, print_json, printable, tell
from vlm_demo.core.errors import InputError, TooLongError
from vlm_demo.core.settings import Settings


@with_settings({**MODEL, **REASON})
def reason(
    settings: Settings,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Images, PDFs and videos.")],
    question: Annotated[str, Option("--question", "-q", help="What to ask.")],
    chain: Annotated[
        Path | None, Option(metavar="TEXTFILE", help="Summarise this chain in place of a new one.")
    ] = None,
    chains: Annotated[int, Option(min=1, max=5, help="Chains to sample.")] = 1,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Reason step by step, and set the summary beside the direct answer.

    \b
    Example:
      vlm-demo reason chart.png -q "How much higher is June than March?"
    """
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.reason.prompts import read_chain_file
    from vlm_demo.tasks.reason.report import reason_record
    from vlm_demo.tasks.reason.task import ReasonOptions, new_run
    from vlm_demo.tasks.streams import Action

    if chain and chains > 1:
        raise InputError("--chain supplies the one chain, so it cannot go with --chains.")
    with Runtime(settings) as runtime, Spinner() as progress:
        runtime.chat.check(question, settings.chat_options)
        given = read_chain_file(chain, str(chain), settings.limits.message_chars) if chain else None
        message, passwords = runtime.files.question(question, files, pages, password)
        model = runtime.pool.default_model()
        options = ReasonOptions(
            model,
            settings.summary_model or model,
            settings.chat_options,
            runtime.prompts,
            passwords,
        )
        try:
            run = new_run(message, options, chains, given)
        except InputError as error:
            raise InputError(f"{chain}: {error}") from error
        runtime.pool.backend(options.summary_model)  # a wrong name should not wait for the chain
        for _ in runtime.reason.advance(run, options, Action()):
            if going := next((reply for reply in run.replies if not reply.finished), None):
                progress.show(going.status)
    failure = next((reply.error for reply in run.replies if reply.error), None)
    record = reason_record(run)
    written = any(reply.text for reply in run.replies)
    broke_off = written and not isinstance(failure, InputError)  # its text is kept
    if json and (broke_off or not failure):
        print_json(record.data)
    elif written and not json:
        print(printable(record.as_markdown()), end="")
    if chain and isinstance(failure, TooLongError):
        raise InputError(f"{chain}: {failure}") from failure
    if failure:
        raise failure
    for note in run.notes if json else ():
        tell(note)
