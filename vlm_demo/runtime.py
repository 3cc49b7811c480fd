"""Builds the long-lived parts from the settings and hands them to the tasks."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Self

from vlm_demo.backends.contract import Spec
from vlm_demo.backends.families import traits_named
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.documents.documents import Documents, IndexCache
from vlm_demo.documents.reader import Reader
from vlm_demo.media.disk import FileStore
from vlm_demo.prompt.files import Files
from vlm_demo.prompt.planning import Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.encoder_files import make_loader, make_matcher
from vlm_demo.tasks.read_ahead import ReadAhead
from vlm_demo.tasks.reason.prompts import Prompts, read_prompts
from vlm_demo.tasks.streams import Action

if TYPE_CHECKING:
    from vlm_demo.tasks.batch.task import BatchTask
    from vlm_demo.tasks.reason.task import ReasonTask
    from vlm_demo.tasks.stored.shelf import Shelf
    from vlm_demo.tasks.transcribe.task import Transcriber

_SMALL_BILLIONS = 1.5
_PASSAGES_IF_SMALL, _PASSAGES_ON_A_CPU = 3, 8


class Runtime:
    def __init__(self, settings: Settings, *, keep_copies: bool = False) -> None:
        """`keep_copies` is for serving visitors: their files are stored in the data folder.

        Otherwise files are read where they lie, and every model's name is the operator's own.
        """
        self.settings = settings
        self.catalog = Catalog.load(settings.catalog)
        if keep_copies and settings.takes_typed_models:
            self.catalog.distrust_all_but(settings.summary_model)
        path, max_chars = settings.prompts, settings.limits.message_chars
        self.prompts = read_prompts(path, str(path), max_chars) if path else Prompts()
        self.pool = ModelRouter(self.catalog, settings)
        store = FileStore(settings.data_dir / "files" if keep_copies else None)
        self.files = Files(store, settings.limits)
        indexes, is_answering = settings.data_dir / "index", self.pool.local.is_answering_on_cpu
        self.documents = Documents(IndexCache(indexes), make_matcher(settings), is_answering)
        budget = self._spares_pages, self._passages_for
        reader = make_loader("reader", settings.reader, Reader)
        planner = Planner(self.files, settings.auto_pages, self.documents, *budget, reader)
        self.chat = ChatTask(self.pool.backend, planner, settings.limits, settings.check_pictures)
        self.read_ahead = ReadAhead(self.chat, lambda name: self.pool.status(name).downloaded)
        self.shelves: list[Shelf] = []  # the page's; their runs use all the above
        self._transcriber: Transcriber | None = None
        self._lock = threading.Lock()

    @cached_property
    def reason(self) -> "ReasonTask":
        from vlm_demo.tasks.reason.task import ReasonTask

        return ReasonTask(self.chat, self.pool.billion_parameters)

    @cached_property
    def batch(self) -> "BatchTask":
        from vlm_demo.tasks.batch.task import BatchTask

        return BatchTask(self.reason, self.pool, self.settings)

    @property
    def transcriber(self) -> "Transcriber":
        from vlm_demo.tasks.transcribe.task import Transcriber

        with self._lock:  # it has processes of its own, so there must be only one
            if self._transcriber is None:
                self._transcriber = Transcriber(self.files, self.pool, self.settings)
            return self._transcriber

    @property
    def served_models(self) -> list[str]:
        """What the API lists: exactly the models named by `--model`, or else all on offer."""
        return list(dict.fromkeys(self.settings.model or self.pool.names()))

    @property
    def offered_models(self) -> list[str]:
        """What the page's pickers list: each fine-tune is followed by its base."""
        names = [each for name in self.served_models for each in (name, self.pool.base_name(name))]
        names += [self.settings.summary_model, *self.pool.local.typed_on_disk()]
        return list(dict.fromkeys(filter(None, names)))

    def default_pair(self) -> tuple[str, str]:
        """The default model with its base, or with one that fits beside it, or with itself."""
        first = self.pool.default_model()
        base = self.pool.base_name(first)
        if base and len(self.settings.model) < 2:
            return first, base  # even if the two must take turns
        others = [name for name in self.offered_models if name not in (first, base)]
        if not (self.settings.model or self.pool.all_remote):
            rival = traits_named(self.pool.resolve(first).family).rival
            rivals = [n for n in others if self.catalog.resolve(n).family.startswith(rival)]
            others = [*filter(self.pool.is_remote, others), *rivals]  # a server's needs no download
        return first, next((name for name in others if self.pool.fit_together(first, name)), first)

    def begin(self, owner: str) -> Action:
        """A visitor's or a client's action. Whoever begins one cancels it when it is over."""
        if self.pool.zero_gpu is None:
            return Action(owner)
        lease = self.pool.zero_gpu.lease()
        action = Action(owner, lease)
        action.on_cancel(lease.end)  # the whole action ends it; its parts do not
        return action

    def _spares_pages(self) -> bool:
        if "auto_pages" in self.settings.model_fields_set or self.pool.all_remote:
            return False
        return not self.pool.hardware.is_gpu

    def _passages_for(self, spec: Spec) -> int:
        """A small model drowns in whole pages, and any model is slow to read them on a CPU."""
        if self.settings.passages is not None:
            return self.settings.passages
        if spec.engine == "server":
            return 0
        if (self.pool.billion_parameters(spec.name) or _SMALL_BILLIONS) < _SMALL_BILLIONS:
            return _PASSAGES_IF_SMALL
        return 0 if self.pool.hardware.is_gpu else _PASSAGES_ON_A_CPU

    def close(self) -> None:
        for shelf in self.shelves:
            shelf.close()
        self.pool.close()
        self.documents.close()
        if self._transcriber:
            self._transcriber.close()
        self.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
