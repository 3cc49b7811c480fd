"""`vlm-demo transcribe`: PDFs and pictures to Markdown or Dolma JSONL."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, complain, printable, tell
from vlm_demo.core.errors import InputError, ModelError, PasswordError
from vlm_demo.core.settings import Settings
from vlm_demo.tasks.transcribe.result import MethodChoice, PageResult, TranscribeOptions

if TYPE_CHECKING:
    from vlm_demo.tasks.transcribe.folder import Written

_FLAGS = {
    **MODEL,
    "max_tokens": Annotated[int | None, Option(help="Longest reply. Default: suits the model.")],
    "temperature": Annotated[float | None, Option(help="The least for any attempt.")],
}


@with_settings(_FLAGS)
def transcribe(
    settings: Settings,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="PDFs and pictures.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets one file for each input.")],
    method: Annotated[
        MethodChoice,
        Option(
            help="auto is model if the model is fit for it. Otherwise it is layout, with"
            " Granite-Docling for formulas and scanned tables."
        ),
    ] = "auto",
    file_format: Annotated[
        Literal["markdown", "dolma"], Option("--format", help="dolma is olmOCR's JSONL.")
    ] = "markdown",
    page_markers: Annotated[
        bool, Option("--page-markers", help="Begin each page of Markdown with <!-- page N -->.")
    ] = False,
    pages: Pages = None,
    password: Password = None,
) -> None:
    """Turn PDFs and pictures into Markdown.

    A rerun continues where the last one stopped. Exits 2 if a file is bad and 1 if a page is,
    after doing all the rest.

    \b
    Example:
      vlm-demo transcribe report.pdf scan.tiff --out pages
    """
    from vlm_demo.prompt.files import pick_pages
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.transcribe.folder import OutputFolder

    folder = OutputFolder(out, file_format, page_markers)
    length = settings.max_tokens if "max_tokens" in settings.model_fields_set else None
    options = TranscribeOptions(method, None, settings.chat_options, length)
    status = 0
    with Runtime(settings) as runtime:
        reason = runtime.transcriber.choose(method, None).why
        for source in dict.fromkeys(files):
            try:
                attachment = runtime.files.attach(source, str(source), password)
                if pages is not None and (attachment.kind == "pdf" or attachment.page_count > 1):
                    attachment = pick_pages(attachment, pages)
                with Spinner() as progress:
                    written = folder.transcribe(
                        runtime.transcriber, source, attachment, options, password, progress.show
                    )
            except ModelError:
                raise  # no other file would fare better
            except InputError as error:
                hint = " Give it with --password." if isinstance(error, PasswordError) else ""
                complain(f"{error}{hint}")
                status = 2
                continue
            if reason:
                tell(reason)
            reason = ""
            _report(source, written)
            status = max(status, int(not all(result.finished for result in written.results)))
    raise Exit(status)


def _report(source: Path, written: "Written") -> None:
    for note in written.notes:
        tell(note)
    for result in written.results:
        turned = [f"Turned by {result.rotation}°."] if result.rotation else []
        if remarks := [*turned, *result.notes]:
            tell(f"{source}, page {result.page}: {' '.join(remarks)}")
        if result.error:
            complain(f"{source}, page {result.page}: {result.error}")
    if written.path:
        counts = Counter(map(_outcome, written.results))
        summary = ", ".join(f"{n} page{'s' * (n > 1)} {what}" for what, n in counts.items())
        earlier = f"; {written.resumed} from an earlier run" if written.resumed else ""
        tell(f"{source}: {summary}{earlier}.")
        print(printable(str(written.path).encode(errors="replace").decode()), flush=True)


def _outcome(result: PageResult) -> str:
    if result.error:
        return "failed"
    if result.blank:
        return "blank"
    if result.no_text:
        return "with no text"
    return f"by {result.method}" + (" as a fallback" if result.fallback else "")
