"""Gathers the subcommands, and turns failures into one line and an exit status."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from vlm_demo import __version__
from vlm_demo.cli import (
    ask,
    batch,
    bench,
    check,
    inspect,
    models,
    parity,
    reason,
    report,
    search,
    serve,
    transcribe,
)
from vlm_demo.cli.options import Debug
from vlm_demo.cli.output import complain, debugging, explain, show_trace
from vlm_demo.core.errors import InputError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve.serve)
app.command()(ask.ask)
app.command()(reason.reason)
app.command()(inspect.inspect)
app.command()(search.search)
app.command()(transcribe.transcribe)
app.command(context_settings={"token_normalize_func": batch.our_flag})(batch.batch)
app.command()(report.report)
app.command()(parity.parity)
app.command()(bench.bench)
app.command()(check.check)
app.add_typer(models.app, name="models")


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Debug = False,
) -> None:
    """Try a vision-language model on your own images, PDFs and videos.

    \b
    Example:
      vlm-demo ask chart.png -q "Which month is highest?"
    """
    if show_version:
        print(__version__)
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows pipe has no Chinese, for one, and a single such character would end the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    debugging.set("--debug" in arguments or os.environ.get("VLM_DEMO_DEBUG") == "1")
    try:
        return app(arguments, prog_name="vlm-demo", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        show_trace(error)
        complain(explain(error))
        return 2 if isinstance(error, InputError | typer.TyperException) else 1
