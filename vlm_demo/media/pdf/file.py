"""An opened PDF: each method is one job for a worker."""

from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from vlm_demo.core.errors import InputError, PasswordError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileVersion, file_version
from vlm_demo.media.file import MediaFile
from vlm_demo.media.pdf.pool import WorkerPool
from vlm_demo.media.pdf.protocol import Action, Embedded, Failure, Job, Source, Summary
from vlm_demo.media.refusals import check_page_count, damaged, page_of

_DEFAULT_PIXELS = 4_000_000  # about 200 dots an inch on A4
_MOST_PIXELS = 40_000_000
_MOST_NAMED = 100
_PROBLEMS = {
    "locked": "locked",
    "xfa": "a dynamic XFA form",
    "large": "past the limit on a file's size",
    "damaged": "damaged",
}


class PdfFile(MediaFile):
    kind = "pdf"

    def __init__(
        self, version: FileVersion, name: str, password: str, limits: Limits, workers: WorkerPool
    ) -> None:
        self.name = name
        self._source = Source(version, password, limits.file_bytes)
        self.has_password = bool(password)
        self._limits = limits
        self._workers = workers
        self._sizes: list[tuple[float, float]] | None = None
        summary: Summary = self._run(name, "summary")
        if summary.page_count == 0:
            raise InputError(f"{name} has no pages; export it again.")
        check_page_count(name, summary.page_count, limits)
        self.page_count = summary.page_count
        if summary.repaired:
            self.notes = (f"{name} is damaged and was repaired; parts of it may be missing.",)
        self.notes += tuple(_embedded_notes(name, summary.embedded))

    def size(self, page: int) -> tuple[float, float]:
        self._check_page(page)
        return self._sizes[page - 1] if self._sizes else self._run_on_page("size", page)

    def sizes(self) -> list[tuple[float, float]]:
        if self._sizes is None:
            self._sizes = self._run(self.name, "sizes")
        return list(self._sizes)

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        wanted = _DEFAULT_PIXELS if max_pixels is None else max_pixels
        budget = int(min(wanted, _MOST_PIXELS, self._limits.megapixels * 1e6))
        size, samples = self._run_on_page("render", page, budget)
        return Image.frombytes("RGB", size, samples)

    def text(self, page: int) -> str:
        return self._run_on_page("text", page)

    def run(self, function: str, page: int, **arguments: object) -> Any:
        """Call `function`, named as "package.module:name", on a `pymupdf.Page` in a worker.

        It gets the page and the keyword arguments; those and its result must pickle. Only the
        worker imports its module, within the page's time limit. The document stays open for
        later jobs, so the function must leave it as it was. Whatever it raises, and a crash or
        a hang, arrives as an `InputError` that names the page.
        """
        return self._run_on_page("call", page, function, arguments)

    def _run_on_page(self, action: Action, page: int, *arguments: object) -> Any:
        self._check_page(page)
        return self._run(page_of(self.name, page), action, page, *arguments)

    def _run(self, subject: str, action: Action, *arguments: object) -> Any:
        reply = self._workers.run(Job(self._source, action, arguments))
        if isinstance(reply, Failure):
            file_version(self._source.version.path, self.name)  # it may be gone, not damaged
            raise self._explain(reply, subject)
        return reply

    def _explain(self, failure: Failure, subject: str) -> InputError:
        match failure.kind:
            case "locked" if self._source.password:
                return PasswordError(f"The password for {self.name} is wrong; try again.")
            case "locked":
                return PasswordError(f"{self.name} is locked; give its password.")
            case "timeout":
                return InputError(
                    f"{subject} took longer to read than the limit of "
                    f"{self._limits.page_seconds:g} seconds a page; leave it out."
                )
            case "crash":
                return InputError(f"{subject} crashed the PDF reader; leave it out.")
            case "xfa":
                return InputError(
                    f"{self.name} is a dynamic XFA form, whose pages hold only a notice;"
                    " open it in Adobe Reader and print it to PDF."
                )
            case _:
                return damaged(subject, failure.cause)


def _embedded_notes(name: str, files: Sequence[Embedded]) -> Iterator[str]:
    if read := [_named(file) for file in files if file.pages]:
        yield f"{name} is a portfolio, and its files follow its cover: {_listed(read)}."
    if unread := [_named(file) for file in files if not file.pages]:
        yield (
            f"{name} has attachments that were not read: {_listed(unread)}."
            " To use one, save it as a file of its own."
        )


def _named(file: Embedded) -> str:
    name = " ".join(file.name.split())[:200]
    if len(file.pages) > 1:
        return f"{name} (pages {file.pages[0]}–{file.pages[-1]})"
    if file.pages:
        return f"{name} (page {file.pages[0]})"
    return f"{name} ({_PROBLEMS[file.problem]})" if file.problem else name


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
