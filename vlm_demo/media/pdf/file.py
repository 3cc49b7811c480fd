"""An opened PDF: each method is one job for a worker."""

from typing import Any

from PIL import Image

from vlm_demo.core.errors import InputError, PasswordError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileVersion, file_version
from vlm_demo.media.file import MediaFile, Survey, Word, check_page_count, damaged
from vlm_demo.media.pdf.workers import PdfJob, PdfSource, UnreadableError, WorkerPool

_DEFAULT_PIXELS = 4_000_000  # about 200 dots an inch on A4
_MOST_PIXELS = 40_000_000


class PdfFile(MediaFile):
    kind = "pdf"

    def __init__(
        self, version: FileVersion, name: str, password: str, limits: Limits, workers: WorkerPool
    ) -> None:
        self.name = name
        self.has_password = bool(password)
        self._source = PdfSource(version, password, limits.file_bytes)
        self._limits = limits
        self._workers = workers
        self.page_count, notes = self.run("vlm_demo.media.pdf.jobs:summary", None)
        self.notes = tuple(f"{name} {note}" for note in notes)
        if self.page_count == 0:
            raise InputError(f"{name} has no pages; export it again.")
        check_page_count(name, self.page_count, limits)

    def size(self, page: int) -> tuple[float, float]:
        return self.run("vlm_demo.media.pdf.jobs:size", page)

    def sizes(self) -> list[tuple[float, float]]:
        return self.run("vlm_demo.media.pdf.jobs:sizes", None)

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        wanted = _DEFAULT_PIXELS if max_pixels is None else max_pixels
        budget = int(min(wanted, _MOST_PIXELS, self._limits.megapixels * 1e6))
        size, samples = self.run("vlm_demo.media.pdf.jobs:render", page, max_pixels=budget)
        return Image.frombytes("RGB", size, samples)

    def survey(self, page: int) -> Survey:
        return self.run("vlm_demo.media.pdf.text:survey", page)

    def words(self, page: int) -> list[Word]:
        return self.run("vlm_demo.media.pdf.text:words", page)

    def run(self, function: str, page: int | None, **arguments: object) -> Any:
        """Call `function`, named as "package.module:name", on a `pymupdf.Page` in a worker.

        It gets the page (for None, the whole `Portfolio`) and the keyword arguments; those and
        its result must pickle. The document stays open for later jobs, so the function must leave
        it as it was. Whatever it raises, and a crash or a hang, arrives as an `InputError`.
        """
        if page is not None:
            self._check_page(page)
        try:
            return self._workers.run(PdfJob(self._source, function, page, arguments))
        except UnreadableError as error:
            file_version(self._source.version.path, self.name)  # it may be gone, not damaged
            subject = f"Page {page} of {self.name}" if page else self.name
            raise self._explain(error, subject) from None

    def _explain(self, error: UnreadableError, subject: str) -> InputError:
        match error.problem:
            case "locked" if self.has_password:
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
                return damaged(subject, error.cause)
