"""The pool on ZeroGPU: every model loads at start-up, and answers only inside a lease."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.contract import Backend, Prepared, Request, Spec, Stream
from vlm_demo.backends.pool import ModelPool, ModelStatus
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.backends.router import ModelRouter
from vlm_demo.backends.zerogpu import child
from vlm_demo.backends.zerogpu.lease import Lease
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Done, Event, Timings, Usage
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings


class ZeroGpuPool(ModelRouter):
    """Build it and call `load_all` on the main thread, before the page is launched.

    Importing `spaces` imitates CUDA on that thread alone, and the launch packs the weights away.
    """

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        import spaces

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # transformers would load on other threads
        # Freeing the server's garbage in a fork could wait for threads that are not there.
        os.register_at_fork(after_in_child=gc.freeze)
        super().__init__(catalog, settings)
        # A second pool, with processors of its own, that the server's threads never touch:
        # a lock that one of them held at the moment of the fork would stay held for ever.
        forked = self._forked = _ForkedPool(catalog, settings)
        self._statuses: dict[str, ModelStatus] = {}

        @spaces.GPU(duration=lambda address, seconds: seconds)
        def on_gpu(address: str, seconds: int) -> None:
            child.serve(forked.backend, address, seconds)

        self._on_gpu = on_gpu

    def load_all(self, names: Iterable[str], tell: Callable[[str], None]) -> None:
        for name in names:
            if not self.is_remote(name):
                tell(f"Loading {name}")
                self._forked.load_here(name)
                # Both now, as the launch deletes the files that the weights came from.
                self._statuses[name] = self._forked.status(name)
                super().backend(name)

    def lease(self) -> Lease:
        return Lease(self._on_gpu, self._settings.limits.gpu_seconds)

    def status(self, name: str) -> ModelStatus:
        return self._statuses.get(name) or super().status(name)

    def backend(self, name: str) -> Backend:
        if self.is_remote(name):
            return super().backend(name)
        if name not in self._statuses:
            raise InputError(f"{name} was not loaded at start-up; add it to VLM_DEMO_MODEL.")
        return _LeasedBackend(super().backend(name), self._settings.limits)

    def load(self, name: str) -> Stream:
        if self.is_remote(name):
            return super().load(name)
        self.backend(name)
        return _NothingToDo()


class _ForkedPool(ModelPool):
    def load_here(self, name: str) -> None:
        """On this thread, leaving the model's own thread to start inside a lease."""
        self.backend(name)
        entry, snapshot = self._lineup.fetch(name)
        worker = self._worker(name, snapshot, self._planner.setup_for(entry))
        progress = Progress(name, lambda _: None)
        downloads.fetch_weights(snapshot, progress)
        try:
            worker.load_here(progress)
        except Abandoned:
            raise ModelError(
                f"{name} does not fit on the GPU beside the models before it; offer fewer in"
                " VLM_DEMO_MODEL."
            ) from None


@dataclass(frozen=True)
class _LeasedBackend:
    local: Backend  # only ever asked what needs no weights
    limits: Limits

    @property
    def spec(self) -> Spec:
        return self.local.spec

    def prepare(self, request: Request) -> Prepared:
        return self.local.prepare(request)

    def stream(self, request: Request) -> Stream:
        request.sampling.check(self.limits)
        if request.background:  # it would spend the visitor's quota on a cache that may not last
            return _NothingToDo()
        if (lease := Lease.current()) is None:
            raise ModelError(f"{self.spec.name} can answer only inside a GPU lease.")
        return lease.stream(self.spec.name, request, self.prepare(request).prompt_tokens)


class _NothingToDo:
    def __init__(self) -> None:
        self._events = iter([Done("stop", Usage(0, 0), Timings())])

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        return next(self._events)

    def cancel(self) -> None:
        pass
