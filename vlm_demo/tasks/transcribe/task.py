"""Transcribe the pages of a PDF or picture."""

import hashlib
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from cachetools import LRUCache

from vlm_demo.backends.contract import Backend, Request
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import (
    InputError,
    PasswordError,
    UnusableModelError,
    VlmDemoError,
    first_line,
)
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment, cache_key
from vlm_demo.core.options import Sampling
from vlm_demo.documents import ocr
from vlm_demo.documents.layout.reader import LayoutReader, is_blank
from vlm_demo.media.file import MediaFile
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe import fitness
from vlm_demo.tasks.transcribe.asking import Asker
from vlm_demo.tasks.transcribe.attempts import Attempts
from vlm_demo.tasks.transcribe.prompts import recipe_for
from vlm_demo.tasks.transcribe.result import Method, MethodChoice, PageResult, TranscribeOptions
from vlm_demo.tasks.transcribe.source import SourcePage

_REVISION = 2  # raise it whenever a model would be asked or judged differently
_LAYOUT_REVISION = 1  # and this whenever the layout method would read a page differently
_REMEMBERED_CHARACTERS = 30_000_000
_LONGEST_SHAPE = 4  # of a page that a model can still read once it is scaled down
_log = logging.getLogger(__name__)


class Entries(Protocol):
    def resolve(self, name: str) -> ModelEntry: ...


class Transcriber:
    def __init__(
        self,
        files: Files,
        catalog: Entries,
        backend_for: Callable[[str], Backend],
        default_model: Callable[[], str],
        named_model: str | None = None,
        loading: tuple[str, ...] = (),
        adapter_identity: Callable[[str], str] = lambda name: "",
        default_is_judged: bool = False,
    ) -> None:
        """`named_model` is the operator's. `default_model` may import torch, so it is put off.

        `loading` is the settings by which `backend_for` could give other replies from one model.
        `default_is_judged` says that the default is a server's, which may well be fit.
        """
        self._files = files
        self._catalog = catalog
        self._backend_for = backend_for
        self._default_model = default_model
        self._named_model = named_model
        self._loading = loading
        self._adapter_identity = adapter_identity
        self._default_is_judged = default_is_judged
        self._layout = LayoutReader(files.limits)
        self._lock = threading.Lock()
        self._done: LRUCache[tuple[str, str, int], PageResult] = LRUCache(
            _REMEMBERED_CHARACTERS, getsizeof=lambda result: 1000 + len(result.markdown)
        )

    def method_for(self, method: MethodChoice, model: str | None) -> tuple[Method, str]:
        """The method that will be used, and a sentence on why. Downloads nothing."""
        if method == "layout":
            return "layout", "Layout analysis and OCR, with no language model."
        model = model or self._named_model
        if model is None and self._default_is_judged:
            model = self._default_model()
        # Neither of the models that the hardware may choose is fit.
        weakness = fitness.weakness(self._catalog.resolve(model)) if model else "is not made for it"
        name = model or "The default model"
        if weakness is None:
            return "model", f"{name} reads each page."
        if method == "model":
            return "model", f"{name} reads each page, but {weakness}; {fitness.ADVICE}."
        return "layout", f"{name} {weakness}, so the layout method is used; {fitness.ADVICE}."

    def fingerprint(self, options: TranscribeOptions) -> str:
        """Equal for options that would give the same pages."""
        settings: tuple[object, ...] = (_REVISION,)
        if self.method_for(options.method, options.model)[0] == "model":
            chat = options.chat_options
            chat = replace(chat, sampling=replace(chat.sampling, max_tokens=0))
            entry = self._catalog.resolve(self._model(options))
            settings += (entry, self._loading, chat, options.max_tokens)
            if adapter := self._adapter_identity(entry.name):  # retraining keeps its name
                settings += (adapter,)
        return hashlib.sha256(ascii(settings).encode()).hexdigest()

    def pages(
        self,
        attachment: Attachment,
        options: TranscribeOptions,
        passwords: Mapping[str, str],
        action: Action,
    ) -> Iterator[Status | PageResult]:
        """The picked pages, or all. Raises for a file or model that is unusable, never a page."""
        media = self._open(attachment, passwords)
        fingerprint, asker = self.fingerprint(options), None
        for number in attachment.pages or range(1, attachment.page_count + 1):
            if action.cancelled:
                return
            key = cache_key(attachment.digest, passwords), fingerprint, number
            with self._lock:
                result = self._done.get(key)
            if result is None:
                where = f"Page {number} of {attachment.page_count}"
                yield Status(where)
                if not asker and self.method_for(options.method, options.model)[0] == "model":
                    asker = self._asker(self._backend_for(self._model(options)), options)
                work = self._page(SourcePage(media, number, self._layout), asker, action)
                result = yield from _prefixed(where, work)
            if result is None:
                return
            if result.finished:
                with self._lock:
                    self._done[key] = result
            yield result

    def first_request(
        self,
        attachments: Sequence[Attachment],
        options: TranscribeOptions,
        passwords: Mapping[str, str],
        backend: Backend,
    ) -> tuple[Request, list[str]]:
        """What the model is first asked about the first picked page, but greedy; and notes."""
        first = attachments[0]
        numbers = first.pages or range(1, first.page_count + 1)
        page = SourcePage(self._open(first, passwords), numbers[0], self._layout)
        is_all = len(attachments) == len(numbers) == 1
        notes = [] if is_all else [f"Only page {page.number} of {first.name} is used."]
        return self._asker(backend, options).request(page, Sampling()), notes

    def notes(self, attachment: Attachment, passwords: Mapping[str, str]) -> tuple[str, ...]:
        """What the file says of itself, such as that only its first pages can be read."""
        return self._open(attachment, passwords).notes

    def is_locked(self, attachment: Attachment) -> bool:
        try:
            self._open(attachment, {})
        except PasswordError:
            return True
        return False

    def close(self) -> None:
        self._layout.close()

    def _open(self, attachment: Attachment, passwords: Mapping[str, str]) -> MediaFile:
        if attachment.kind == "video":
            raise InputError(f"{attachment.name} is a video; transcribe a PDF or a picture.")
        return self._files.open(attachment, passwords).media

    def _model(self, options: TranscribeOptions) -> str:
        return options.model or self._named_model or self._default_model()

    def _asker(self, backend: Backend, options: TranscribeOptions) -> Asker:
        recipe = recipe_for(self._catalog.resolve(self._model(options)))
        return Asker(backend, recipe, options, self._files.limits.new_tokens)

    def _page(
        self, page: SourcePage, asker: Asker | None, action: Action
    ) -> Generator[Status, None, PageResult | None]:
        """None if it was cancelled."""
        result = PageResult(page.number)
        try:
            if is_blank(page.media, page.number):
                return replace(result, blank=True, edition=_layout_edition())
            breadth, length = sorted(page.media.size(page.number))
            if asker and length > max(_LONGEST_SHAPE * breadth, asker.recipe.longest_side):
                note = "The page is too long for a model to read, so the layout method was used."
                result = replace(result, fallback=True, notes=(note,))
            elif asker:
                result = yield from Attempts(asker, page, action).run()
                if not result.fallback:
                    markdown = "\n\n".join((result.markdown, *page.comments()))
                    return replace(result, markdown=markdown)
            if action.cancelled:
                return None
            result = replace(result, method="layout")
            return _by_layout(page, result)
        except UnusableModelError:
            raise
        except VlmDemoError as error:
            return replace(result, error=str(error))
        except Exception as error:
            _log.debug("Transcribing a page failed", exc_info=True)
            return replace(result, error=f"The page could not be read ({first_line(error)}).")


def is_current(result: PageResult) -> bool:
    """Whether a saved page still stands."""
    return result.finished and (result.method == "model" or result.edition == _layout_edition())


def _layout_edition() -> str:
    return " ".join((str(_LAYOUT_REVISION), *ocr.scripts()))


def _by_layout(page: SourcePage, result: PageResult) -> PageResult:
    laid_out = page.laid_out
    notes, error = list(result.notes), laid_out.error
    if laid_out.unread == "most":
        error = ocr.unread_note(laid_out.unread)
    elif laid_out.unread:
        notes.append(ocr.unread_note(laid_out.unread))
    no_text = not (laid_out.markdown or error)
    if no_text:
        notes.append("The page is not blank, but no text was found on it.")
    return replace(
        result,
        markdown=laid_out.markdown,
        rotation=laid_out.turn,
        is_table=laid_out.is_table,
        notes=tuple(notes),
        no_text=no_text,
        error=error,
        edition=_layout_edition(),
    )


def _prefixed(
    where: str, work: Generator[Status, None, PageResult | None]
) -> Generator[Status, None, PageResult | None]:
    try:
        while True:
            yield Status(f"{where} · {next(work).text}")
    except StopIteration as finished:
        return finished.value
    finally:
        work.close()
