"""Transcribe the pages of a PDF or picture."""

import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from cachetools import LRUCache

from vlm_demo.backends.checkpoints import downloads, layout
from vlm_demo.backends.contract import Backend, Request
from vlm_demo.backends.families import traits_named, traits_of
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import (
    BusyError,
    InputError,
    PasswordError,
    UnusableModelError,
    VlmDemoError,
    first_line,
)
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment, cache_key
from vlm_demo.core.options import Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.documents import ocr
from vlm_demo.documents.layout.reader import LaidOut, LayoutReader, is_blank
from vlm_demo.media.file import MediaFile
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe import docling, olmocr
from vlm_demo.tasks.transcribe.page import Page
from vlm_demo.tasks.transcribe.result import MethodChoice, PageResult, TranscribeOptions

_REVISION = 2  # raise it whenever a model would be asked or judged differently
_LAYOUT_REVISION = 3  # and this whenever the layout or docling method would read a page differently
_REMEMBERED_CHARACTERS = 30_000_000
_LONGEST_SHAPE, _LONGEST_SIDE = 4, 1288  # of a page that a model can still read once it is scaled
_ADVICE = "olmOCR, Qwen2.5-VL and Qwen3-VL suit transcription"
# A page's result so far, with its blocks where a model has changed them.
_Reading = Generator[Status, None, tuple[PageResult, LaidOut | None]]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenMethod:
    method: MethodChoice  # "auto" is the layout method, with `model` for its regions
    model: str
    why: str


class Transcriber:
    def __init__(self, files: Files, models: ModelRouter, settings: Settings) -> None:
        self._files = files
        self._models = models
        self._settings = settings
        self._layout = LayoutReader(files.limits)
        self._lock = threading.Lock()
        self._done: LRUCache[tuple[str, str, int], PageResult] = LRUCache(
            _REMEMBERED_CHARACTERS, getsizeof=lambda result: 1000 + len(result.markdown)
        )

    def choose(self, method: MethodChoice, model: str | None) -> ChosenMethod:
        """Downloads nothing. The hardware's default is put off, as finding it imports torch."""
        if method == "layout":
            return ChosenMethod("layout", "", "Layout analysis and OCR, with no language model.")
        settings, helper = self._settings, self._settings.docling
        model = model or next(iter(settings.model), None)
        if model is None and (method == "model" or (method == "auto" and settings.server)):
            model = self._models.default_model()
        entry = self._models.resolve(model) if model else None
        if entry and _writes_doctags(entry):
            method, helper = "docling", entry.name
        if method == "docling":
            helper = Settings.model_fields["docling"].default if helper == "none" else helper
            return ChosenMethod(
                "docling", helper, f"{helper} reads each page, checked against its text."
            )
        weakness = _weakness(entry) if entry else "is not made for it"
        name = model or "The default model"
        if weakness is None:
            return ChosenMethod("model", name, f"{name} reads each page.")
        if method == "model":
            return ChosenMethod(
                "model", name, f"{name} reads each page, but {weakness}; {_ADVICE}."
            )
        why = f"{name} {weakness}, so the layout method is used"
        if helper == "none":
            return ChosenMethod("layout", "", f"{why}; {_ADVICE}.")
        return ChosenMethod(
            "auto", helper, f"{why}, with {helper} for formulas and scanned tables."
        )

    def fingerprint(self, options: TranscribeOptions) -> str:
        """Equal for options that would give the same pages."""
        choice, chat = self.choose(options.method, options.model), options.chat_options
        facts: tuple[object, ...] = (_REVISION,)
        loading = (self._settings.engine, self._settings.dtype, self._settings.required_rounding)
        if choice.method == "auto":
            facts += (choice.model, loading)
        elif choice.model:
            chat = replace(chat, sampling=replace(chat.sampling, max_tokens=0))
            facts += (self._models.resolve(choice.model), loading, chat, options.max_tokens)
            if adapter := self._models.adapter_identity(choice.model):  # retraining keeps its name
                facts += (adapter,)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def pages(
        self,
        attachment: Attachment,
        options: TranscribeOptions,
        passwords: Mapping[str, str],
        action: Action,
    ) -> Iterator[Status | PageResult]:
        """The picked pages, or all. Raises for a file or model that is unusable, never a page."""
        media, fingerprint = self._open(attachment, passwords), self.fingerprint(options)
        run = self._run(options)
        for number in attachment.pages or range(1, attachment.page_count + 1):
            key = cache_key(attachment.digest, passwords), fingerprint, number
            with self._lock:
                result = self._done.get(key)
            if result is None and not action.cancelled:
                result = yield from run.read(Page(media, number, self._layout, action))
            if result is None or action.cancelled:
                return
            if is_current(result):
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
        first, run = attachments[0], self._run(replace(options, method="model"))
        numbers = first.pages or range(1, first.page_count + 1)
        page = Page(self._open(first, passwords), numbers[0], self._layout, Action())
        is_all = len(attachments) == len(numbers) == 1
        notes = [] if is_all else [f"Only page {page.number} of {first.name} is used."]
        if run.choice.method == "docling":
            return run.docling_request(page), notes
        return run.asker(backend).request(page, Sampling()), notes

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

    def _run(self, options: TranscribeOptions) -> "_Run":
        choice = self.choose(options.method, options.model)
        return _Run(self._models, choice, options, self._files.limits.new_tokens)


@dataclass
class _Run:
    """Reads one file's pages, and opens the model when the first of them needs it."""

    models: ModelRouter
    choice: ChosenMethod
    options: TranscribeOptions
    token_limit: int  # the operator's
    failure: VlmDemoError | None = None  # of the model for regions, which is then not tried again

    @cached_property
    def backend(self) -> Backend:
        return self.models.backend(self.choice.model)

    def asker(self, backend: Backend) -> olmocr.Asker:
        recipe = olmocr.recipe_for(self.models.resolve(self.choice.model))
        return olmocr.Asker(backend, recipe, self.options, self.token_limit)

    def docling_request(self, page: Page) -> Request:
        tokens = min(self.options.max_tokens or docling.PAGE_TOKENS, self.token_limit)
        return docling.page_request(page, self.options.chat_options.detail, tokens)

    def read(self, page: Page) -> Generator[Status, None, PageResult]:
        yield page.status()
        if self.choice.method in ("model", "docling"):
            _ = self.backend  # one that cannot be opened ends the run
        asker = self.asker(self.backend) if self.choice.method == "model" else None
        result = PageResult(page.number, edition=_edition())
        try:
            if is_blank(page.media, page.number):
                return replace(result, blank=True)
            result, laid_out = yield from self._by_model(page, asker, result)
            if result.method != "model" and not page.action.cancelled:
                result = _with_text(result, laid_out or page.laid_out)
        except UnusableModelError:
            raise
        except VlmDemoError as error:
            result = replace(result, error=str(error))
        except Exception as error:
            _log.debug("Transcribing a page failed", exc_info=True)
            result = replace(result, error=f"The page could not be read ({first_line(error)}).")
        used = page.prompt_tokens, page.completion_tokens
        return replace(result, prompt_tokens=used[0], completion_tokens=used[1])

    def _by_model(self, page: Page, asker: olmocr.Asker | None, result: PageResult) -> _Reading:
        if self.choice.method == "auto" and page.laid_out.regions:
            return (yield from self._with_regions(page, result))
        if self.choice.method in ("auto", "layout"):
            return result, None
        breadth, length = sorted(page.media.size(page.number))
        if length > max(_LONGEST_SHAPE * breadth, _LONGEST_SIDE):
            note = "The page is too long for a model to read, so the layout method was used."
            return replace(result, fallback=True, notes=(note,)), None
        if asker:
            return replace((yield from asker.read(page)), edition=result.edition), None
        failure = None
        try:
            outcome = yield from docling.read_page(page, self.backend, self.docling_request(page))
        except UnusableModelError:
            raise
        except VlmDemoError as error:
            outcome, failure = "error", error
        if isinstance(outcome, LaidOut):
            return replace(result, method="docling"), outcome
        given_up = page.given_up(self.backend, Counter([outcome]), failure)
        return replace(given_up, edition=result.edition), None

    def _with_regions(self, page: Page, result: PageResult) -> _Reading:
        name, regions = self.choice.model, page.laid_out.regions
        if self.failure is None or isinstance(self.failure, BusyError):
            try:
                yield page.status(f"Opening {name}")
                written = yield from docling.read_regions(page, self.backend, self.token_limit)
            except VlmDemoError as error:
                self.failure = error
            else:
                kinds = Counter(region.kind for region in regions if region not in written)
                missed = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in kinds.items())
                note = f"{name} misread {missed}, so the page's own characters were kept."
                result = replace(result, notes=(note,) if missed else ())
                method = "layout+docling" if written else result.method
                return replace(result, method=method), page.laid_out.filled(written)
        note = f"Formulas and scanned tables are by the layout method alone, since {name} failed:"
        return replace(result, notes=(f"{note} {self.failure}",), edition=""), None


def is_current(result: PageResult) -> bool:
    """Whether a saved page still stands."""
    return result.finished and (result.method == "model" or result.edition == _edition())


def _edition() -> str:
    return " ".join((str(_LAYOUT_REVISION), *ocr.scripts()))


def _writes_doctags(entry: ModelEntry) -> bool:
    """A folder or a server's model has only its name to tell by."""
    own_name = "/".join(entry.source.casefold().split("/")[-3:])
    by_name = "granite-docling" in own_name or "smoldocling" in own_name
    return entry.transcribe_prompt == "doctags" or (not entry.transcribe_prompt and by_name)


def _weakness(entry: ModelEntry) -> str | None:
    """Why the model is unfit, to follow its name. Reads only what is already on disk."""
    if entry.transcribe_prompt:
        return None
    with suppress(VlmDemoError):
        if not entry.server and (snapshot := downloads.find_on_disk(entry)):
            return traits_of(layout.read_json(snapshot.folder / layout.CONFIG), entry.name).weakness
    return traits_named(entry.family).weakness


def _with_text(result: PageResult, laid_out: LaidOut) -> PageResult:
    notes, error, markdown = list(result.notes), laid_out.error, laid_out.markdown
    if laid_out.unread == "most":
        error = ocr.unread_note(laid_out.unread)
    elif laid_out.unread:
        notes.append(ocr.unread_note(laid_out.unread))
    if not (markdown or error):
        notes.append("The page is not blank, but no text was found on it.")
    left_out = {" ".join(b.filled({}).text.split()): b.is_running for b in laid_out.furniture}
    if once := [f"“{text}”" for text, is_running in left_out.items() if not is_running]:
        notes.append(f"Left out as a header or footer: {', '.join(once)}.")
    return replace(
        result,
        markdown=markdown,
        rotation=laid_out.turn,
        is_table=laid_out.is_table,
        notes=tuple(notes),
        no_text=not (markdown or error),
        error=error,
        left_out=tuple(left_out),
    )
