"""The pool on ZeroGPU: every model loads at start-up, and answers only inside a lease."""

import gc
import os
from dataclasses import dataclass

from vlm_demo.backends.contract import Backend, ModelStatus, Prepared, Request, Spec, Stream
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import Abandoned
from vlm_demo.backends.stream import EventStream
from vlm_demo.backends.zerogpu import child
from vlm_demo.backends.zerogpu.lease import Lease
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings


class ZeroGpuPool:
    """Build it and call `load_here` on the main thread, before the page is launched.

    Importing `spaces` imitates CUDA on that thread alone, and the launch packs the weights away.
    """

    def __init__(self, pool: ModelPool, catalog: Catalog, settings: Settings) -> None:
        """`pool` prepares requests in the server's process, and never loads weights."""
        import spaces

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # transformers would load on other threads
        # Freeing the server's garbage in a fork could wait for threads that are not there.
        os.register_at_fork(after_in_child=gc.freeze)
        self._pool = pool
        self._limits = settings.limits
        # A second pool, with processors of its own, that the server's threads never touch:
        # a lock that one of them held at the moment of the fork would stay held for ever.
        forked = self._forked = ModelPool(catalog, settings)
        self._statuses: dict[str, ModelStatus] = {}

        @spaces.GPU(duration=lambda address, seconds: seconds)
        def on_gpu(address: str, seconds: int) -> None:
            child.serve(forked.backend, address, seconds)

        self._on_gpu = on_gpu

    def load_here(self, name: str) -> None:
        try:
            self._forked.load_here(name)
        except Abandoned:
            raise ModelError(
                f"{name} does not fit on the GPU beside the models before it; offer fewer in"
                " VLM_DEMO_MODEL."
            ) from None
        # Both now, as the launch deletes the files that the weights came from.
        self._statuses[name] = self._forked.status(name)
        self._pool.backend(name)

    def lease(self) -> Lease:
        return Lease(self._on_gpu, self._limits.gpu_seconds)

    def status(self, name: str) -> ModelStatus:
        return self._statuses.get(name) or self._pool.status(name)

    def backend(self, name: str) -> Backend:
        if name not in self._statuses:
            raise InputError(f"{name} was not loaded at start-up; add it to VLM_DEMO_MODEL.")
        return _LeasedBackend(self._pool.backend(name), self._limits)

    def load(self, name: str) -> Stream:
        self.backend(name)
        return EventStream.finished()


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
            return EventStream.finished()
        if (lease := Lease.current()) is None:
            raise ModelError(f"{self.spec.name} can answer only inside a GPU lease.")
        return lease.stream(self.spec.name, request, self.prepare(request).prompt_tokens)
