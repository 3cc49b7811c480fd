"""`vlm-demo search`: the pages of a PDF that a question is about."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vlm_demo.cli.options import Json, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, print_json, printable, tell
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.prompt.page_search import FoundPages


@with_settings({})
def search(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="PDF", help="The document.")],
    questions: Annotated[
        list[str], Option("--question", "-q", help="What to look for; repeatable.")
    ],
    top: Annotated[int, Option(min=1, metavar="K", help="How many pages to list.")] = 5,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """List the pages of a PDF that best match each question.

    \b
    Example:
      vlm-demo search report.pdf -q "What was the revenue in 2018?" --top 3
    """
    from vlm_demo.prompt.page_search import PageSearch
    from vlm_demo.runtime import Runtime

    with Runtime(settings) as runtime:
        for question in questions:
            runtime.chat.check(question, ChatOptions())
        (attachment,) = runtime.files.attach_all([file], pages, password)
        if attachment.kind == "video":
            raise InputError(f"{attachment.name} is a video, which has no pages to search.")
        opened = runtime.files.open(attachment, {attachment.digest: password or ""})
        finder = PageSearch(runtime.documents, opened, top)
        told: set[str] = set()
        for question in questions:
            choice = _with_progress(finder.find(question))
            notes = list(choice.notes)
            if choice.method not in ("search", "named"):
                notes.append(f"{attachment.name}: {choice.how}.")
            elif choice.nothing_bears:
                notes.append(f"Nothing in {attachment.name} seems to bear on “{question}”.")
            for note in notes:
                if note not in told:
                    tell(note)
            told.update(notes)
            _print(question, choice, notes, json)


def _with_progress(steps: Generator[Status, None, "FoundPages"]) -> "FoundPages":
    with Spinner() as progress:
        while True:
            try:
                progress.show(next(steps).text)
            except StopIteration as finished:
                return finished.value


def _print(question: str, choice: "FoundPages", notes: list[str], json: bool) -> None:
    printed = {page: choice.printed[page] for page in choice.pages if page in choice.printed}
    if json:
        print_json(
            {"question": question, "pages": choice.pages, "printed": printed, "notes": notes}
        )
        return
    pages = (f"{n} (printed {printed[n]})" if n in printed else str(n) for n in choice.pages)
    print(printable(f"{' '.join(question.split())}\t{', '.join(pages)}"))
