"""One action's GPU lease, as the server's process sees it."""

import contextvars
import itertools
import queue
import re
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from vlm_demo.backends.contract import Clip, Picture, Request
from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.stream import Arrival, EventStream, Ticket
from vlm_demo.backends.zerogpu.child import Cancel, Command, Start
from vlm_demo.core.errors import ModelError, first_line
from vlm_demo.core.events import Done, Timings, Token, Usage

OnGpu = Callable[[str, int], None]  # runs `child.serve` with an address and seconds, on a GPU

# ZeroGPU refuses a lease longer than what is left of the visitor's quota, so these are tight.
_START_S = 15  # moving the weights onto the GPU, and its first slow steps
_PICTURE_S = 1
_TOKENS_PER_S = 35  # a 7B model through model.generate
_PATIENCE_S = 180  # beyond the lease itself; ZeroGPU's queue gives up after a minute

_current: contextvars.ContextVar["Lease"] = contextvars.ContextVar("lease")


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

    def __init__(self, on_gpu: OnGpu, most_seconds: int) -> None:
        self.expected = (1, 0)  # answers, and the most tokens in each
        self._on_gpu = on_gpu
        self._most_seconds = most_seconds
        # ZeroGPU finds whose quota to use in the context of the visitor's request.
        self._context = contextvars.copy_context()
        self._numbers = itertools.count()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._ending = False
        self._lock = threading.Lock()  # guards what follows
        self._tickets: dict[int, _Leased] = {}
        self._begun = False
        self._failure = ""

    @staticmethod
    def current() -> "Lease | None":
        return _current.get(None)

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
            self._commands.put(Start(number, model, request))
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
            with (
                tempfile.TemporaryDirectory(prefix="vlm-demo-lease-") as folder,
                socket.socket(socket.AF_UNIX) as listener,
            ):
                address = str(Path(folder) / "socket")
                listener.bind(address)
                listener.listen()
                with self._talking(listener):
                    self._on_gpu(address, seconds)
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

    @contextmanager
    def _talking(self, listener: socket.socket) -> Iterator[None]:
        over = threading.Event()
        talker = threading.Thread(target=self._talk, args=(listener, over), daemon=True)
        talker.start()
        try:
            yield
        finally:
            over.set()
            talker.join()

    def _talk(self, listener: socket.socket, over: threading.Event) -> None:
        if (connection := _accept(listener, over)) is None:
            return
        with connection, suppress(EOFError, OSError):
            if self._ending:  # stopped while waiting for a GPU
                connection.send(None)
            while True:
                self._call_off_cancelled()
                with suppress(queue.Empty, OSError):  # replies may still wait to be read
                    while True:
                        connection.send(self._commands.get_nowait())
                if connection.poll(POLL_S):
                    self._deliver(*connection.recv())
                elif over.is_set():
                    return

    def _call_off_cancelled(self) -> None:
        with self._lock:
            for number in [n for n, ticket in self._tickets.items() if ticket.cancelled.is_set()]:
                del self._tickets[number]
                self._commands.put(Cancel(number))

    def _deliver(self, number: int, reply: Arrival) -> None:
        with self._lock:
            if ticket := self._tickets.get(number):  # or it has been given up on
                ticket.tokens += isinstance(reply, Token)
                ticket.arrivals.put(reply)
                if isinstance(reply, Done | Exception):
                    del self._tickets[number]


def _accept(listener: socket.socket, over: threading.Event) -> Connection | None:
    listener.settimeout(POLL_S)
    while not over.is_set():
        with suppress(TimeoutError):
            peer, _ = listener.accept()
            peer.setblocking(True)
            return Connection(peer.detach())
    return None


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
