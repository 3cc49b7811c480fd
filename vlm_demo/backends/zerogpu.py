"""Hugging Face's ZeroGPU, which lends a GPU to a forked process for a number of seconds.

A lease's arguments are fixed when it begins, but a later stage's request depends on an earlier
answer, so the server's process and the fork talk over a socket.
"""

import contextvars
import gc
import itertools
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener

from vlm_demo.backends.contract import Backend, Clip, ModelStatus, Picture, Request, Stream
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import POLL_S, Abandoned
from vlm_demo.backends.stream import Arrival, EventStream, Ticket
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done, Timings, Token, Usage
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings

# Starts a numbered request on a model, cancels the one with this number, or ends the lease.
_Command = tuple[int, str, Request] | int | None

# ZeroGPU refuses a lease longer than what is left of the visitor's quota, so these are tight.
_START_S = 15  # moving the weights onto the GPU, and its first slow steps
_PICTURE_S = 1
_TOKENS_PER_S = 35  # a 7B model through model.generate
_PATIENCE_S = 180  # beyond the lease itself; ZeroGPU's queue gives up after a minute

_current: contextvars.ContextVar["Lease"] = contextvars.ContextVar("lease")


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
            serve(forked.backend, address, seconds)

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

    def lease(self) -> "Lease":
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


class _LeasedBackend:
    def __init__(self, local: Backend, limits: Limits) -> None:
        """`local` is only ever asked what needs no weights."""
        self.spec, self.prepare, self._limits = local.spec, local.prepare, limits

    def stream(self, request: Request) -> Stream:
        request.sampling.check(self._limits)
        if request.background:  # it would spend the visitor's quota on a cache that may not last
            return EventStream.finished()
        if (lease := _current.get(None)) is None:
            raise ModelError(f"{self.spec.name} can answer only inside a GPU lease.")
        return lease.stream(self.spec.name, request, self.prepare(request).prompt_tokens)


def duration(first: Request, answers: int, tokens: int, most: int) -> int:
    """Seconds for so many answers of so many tokens, about pictures like the first request's."""
    parts = [part for turn in first.turns for part in turn.parts]
    pictures = sum(isinstance(part, Picture) for part in parts)
    pictures += sum(len(part.frames) for part in parts if isinstance(part, Clip))
    each = pictures * _PICTURE_S + max(tokens, first.sampling.max_tokens) / _TOKENS_PER_S
    return min(most, round(_START_S + answers * each))


class _Leased(Ticket):
    tokens = 0

    def done_so_far(self) -> Done:
        return Done("cancelled", Usage(self.prompt_tokens, self.tokens), Timings())


class Lease:
    """Begins with its first request, so that choosing and drawing pages costs no quota."""

    def __init__(self, on_gpu: Callable[[str, int], None], most_seconds: int) -> None:
        """`on_gpu` runs `serve` with an address and seconds."""
        self.expected = (1, 0)  # answers, and the most tokens in each
        self._on_gpu = on_gpu
        self._most_seconds = most_seconds
        # ZeroGPU finds whose quota to use in the context of the visitor's request.
        self._context = contextvars.copy_context()
        self._numbers = itertools.count()
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._ending = False
        self._lock = threading.Lock()  # guards what follows
        self._tickets: dict[int, _Leased] = {}
        self._begun = False
        self._failure = ""

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def stream(self, model: str, request: Request, prompt_tokens: int) -> EventStream:
        ticket = _Leased(prompt_tokens=prompt_tokens, status="Waiting for a GPU")
        stream = EventStream(ticket)
        with self._lock:
            if self._failure:
                raise ModelError(self._failure)
            if self._ending:
                stream.cancel()
                return stream
            number = next(self._numbers)
            self._tickets[number] = ticket
            self._commands.put((number, model, request))
            if not self._begun:
                self._begun = True
                seconds = duration(request, *self.expected, self._most_seconds)
                threading.Thread(
                    target=self._context.run, args=(self._hold, seconds), name="lease", daemon=True
                ).start()
        return stream

    def end(self) -> None:
        """Thread-safe and non-blocking."""
        self._ending = True
        self._commands.put(None)

    def _hold(self, seconds: int) -> None:
        failure = (
            f"The {seconds} seconds of GPU time for this request ran out. What was written is"
            " kept; ask for less at once to get the rest."
        )
        silent = ["Hugging Face's shared GPU did not answer; try again."]
        watchdog = threading.Timer(seconds + _PATIENCE_S, self._fail, silent)
        watchdog.daemon = True
        watchdog.start()
        try:
            with Listener(family="AF_UNIX") as listener:
                talker = threading.Thread(target=self._talk, args=(listener,), daemon=True)
                talker.start()
                try:
                    self._on_gpu(str(listener.address), seconds)
                finally:
                    Client(listener.address).close()  # or it would wait for a fork that never came
                    talker.join()
        except Exception as error:
            failure = _explain(error)
        watchdog.cancel()
        self._fail(failure)

    def _fail(self, failure: str) -> None:
        with self._lock:
            self._failure = failure
            unanswered, self._tickets = self._tickets, {}
        for ticket in unanswered.values():
            ticket.arrivals.put(ModelError(failure))

    def _talk(self, listener: Listener) -> None:
        with suppress(EOFError, OSError), listener.accept() as connection:
            if self._ending:  # stopped while waiting for a GPU
                connection.send(None)
            while True:
                self._call_off_cancelled()
                with suppress(queue.Empty, OSError):  # replies may still wait to be read
                    while True:
                        connection.send(self._commands.get_nowait())
                if connection.poll(POLL_S):
                    self._deliver(*connection.recv())

    def _call_off_cancelled(self) -> None:
        with self._lock:
            for number in [n for n, ticket in self._tickets.items() if ticket.cancelled.is_set()]:
                del self._tickets[number]
                self._commands.put(number)

    def _deliver(self, number: int, reply: Arrival) -> None:
        with self._lock:
            if ticket := self._tickets.get(number):  # or it has been given up on
                ticket.tokens += isinstance(reply, Token)
                ticket.arrivals.put(reply)
                if isinstance(reply, Done | Exception):
                    del self._tickets[number]


def _explain(error: Exception) -> str:
    """ZeroGPU raises Gradio's errors, which have a title and a message that may hold HTML."""
    message = re.sub(r"<[^>]*>", "", str(getattr(error, "message", "") or first_line(error)))
    message = " ".join(message.split()).rstrip(".")
    if "quota" in str(getattr(error, "title", "")).lower():
        return (
            f"Your free GPU time on Hugging Face is used up, or too short for this request"
            f" ({message}). Sign in to Hugging Face for more, lower Length under Settings,"
            " or come back later."
        )
    return f"Hugging Face's shared GPU could not answer ({message}); try again."


def serve(backend_for: Callable[[str], Backend], address: str, seconds: int) -> None:
    """Runs in the fork until told to end or the time is up, and leaves nothing on the GPU."""
    deadline = time.monotonic() + seconds
    sending, wanted, answers = threading.Lock(), set[int](), []

    def answer(number: int, model: str, request: Request) -> None:
        for reply in _replies(backend_for, model, request, lambda: number in wanted):
            with sending, suppress(OSError):
                if number in wanted:  # or a lease that ran out would look like the user's Stop
                    connection.send((number, reply))

    # This thread only reads, or both sides could wait to write.
    with Client(address) as connection:
        for command in _commands(connection, deadline):
            if isinstance(command, int):
                wanted.discard(command)
            else:
                wanted.add(command[0])
                answers.append(threading.Thread(target=answer, args=command))
                answers[-1].start()
        wanted.clear()
        for thread in answers:
            thread.join()


def _replies(
    backend_for: Callable[[str], Backend], model: str, request: Request, wanted: Callable[[], bool]
) -> Iterator[Arrival]:
    """An error travels as a value, since ZeroGPU drops a raised one's message."""
    try:
        for event in (stream := backend_for(model).stream(request)):
            yield event
            if not wanted():
                stream.cancel()
    except VlmDemoError as error:
        yield error
    except Exception as error:
        yield ModelError(f"{model} failed: {first_line(error)}; try again.")


def _commands(connection: Connection, deadline: float) -> Iterator[tuple[int, str, Request] | int]:
    with suppress(EOFError, OSError):  # the server has gone
        while (left := deadline - time.monotonic()) > 0 and connection.poll(left):
            if (command := connection.recv()) is None:
                return
            yield command
