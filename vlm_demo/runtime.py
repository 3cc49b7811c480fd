"""Builds the long-lived parts from the settings and hands them to the tasks."""

from types import TracebackType
from typing import Self

from vlm_demo.backends.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.media.store import FileStore
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.files import Files
from vlm_demo.tasks.planning import Planner


class Runtime:
    def __init__(self, settings: Settings, *, keep_copies: bool = False) -> None:
        """`keep_copies` stores files in the data folder; otherwise they are read where they lie."""
        self.settings = settings
        self.catalog = Catalog.load(settings.catalog)
        self.pool = ModelPool(self.catalog, settings)
        store = FileStore(settings.data_dir / "files" if keep_copies else None)
        self.files = Files(store, settings.limits)
        planner = Planner(self.files, settings.auto_pages)
        self.chat = ChatTask(self.pool.backend, planner, settings.limits)

    @property
    def offered_models(self) -> list[str]:
        named = dict.fromkeys(self.settings.model)
        return list(named) or [entry.name for entry in self.catalog.entries]

    def close(self) -> None:
        self.pool.close()
        self.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
