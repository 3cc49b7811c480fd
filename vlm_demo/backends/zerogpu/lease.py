"""One action's GPU lease, as the server's process sees it."""

import contextvars
import itertools
import queue
import re
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from vlm_demo.backends.contract import Clip, Picture, Request
from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.zerogpu.child import Cancel, Command, Reply, Start
from vlm_demo.core.errors import ModelError, first_line
from vlm_demo.core.events import Done, Event, Status, Timings, Token, Usage

OnGpu = Callable[[str, int], None]  # runs `child.serve` with an address and seconds, on a GPU

# ZeroGPU refuses a lease longer than what is left of the visitor's quota, so these are tight.
_START_S = 15  # moving the weights onto the GPU, and its first slow steps
_PICTURE_S = 1
_TOKENS_PER_S = 35  # a 7B model through model.generate
_HEARTBEAT_S = 0.3
_PATIENCE_S = 180  # beyond the lease itself; ZeroGPU's queue gives up after a minute

_current: contextvars.ContextVar["Lease"] = contextvars.ContextVar("lease")


def duration(first: Request, answers: int, tokens: int, most: int) -> int:
    """Seconds for so many answers of so many tokens, about pictures like the first request's."""
    parts = [part for turn in first.turns for part in turn.parts]
    pictures = sum(isinstance(part, Picture) for part in parts)
    pictures += sum(len(part.frames) for part in parts if isinstance(part, Clip))
    each = pictures * _PICTURE_S + max(tokens, first.sampling.max_tokens) / _TOKENS_PER_S
    return min(most, round(_START_S + answers * each))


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
        self._replies: dict[int, queue.SimpleQueue[Reply]] = {}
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

    def stream(self, model: str, request: Request, prompt_tokens: int) -> "LeasedStream":
        with self._lock:
            if self._failure:
                raise ModelError(self._failure)
            number = next(self._numbers)
            stream = LeasedStream(prompt_tokens, lambda: self._commands.put(Cancel(number)))
            if self._ending:
                stream.cancel()
                return stream
            self._replies[number] = stream.replies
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
            unanswered, self._replies = self._replies, {}
        for replies in unanswered.values():
            replies.put(ModelError(failure))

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
                with suppress(queue.Empty, OSError):  # replies may still wait to be read
                    while True:
                        connection.send(self._commands.get_nowait())
                if connection.poll(POLL_S):
                    self._deliver(*connection.recv())
                elif over.is_set():
                    return

    def _deliver(self, number: int, reply: Reply) -> None:
        with self._lock:
            if number not in self._replies:  # given up on
                return
            self._replies[number].put(reply)
            if isinstance(reply, Done | Exception):
                del self._replies[number]


class LeasedStream:
    """The lease refers only to `replies`, so dropping the stream cancels its request."""

    def __init__(self, prompt_tokens: int, call_off: Callable[[], None]) -> None:
        self.replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._call_off = weakref.finalize(self, call_off)
        self._prompt_tokens = prompt_tokens
        self._tokens = 0
        self._status = "Waiting for a GPU"
        self._ended = False

    def __iter__(self) -> "LeasedStream":
        return self

    def __next__(self) -> Event:
        if self._ended:
            raise StopIteration
        reply = self._receive()
        self._ended = isinstance(reply, Done | Exception)
        if isinstance(reply, Exception):
            raise reply
        self._tokens += isinstance(reply, Token)
        self._status = reply.text if isinstance(reply, Status) else "Writing the answer"
        return reply

    def cancel(self) -> None:
        self._call_off()

    def _receive(self) -> Reply:
        reply: Reply = Status(self._status)
        if self._call_off.alive:
            with suppress(queue.Empty):
                reply = self.replies.get(timeout=_HEARTBEAT_S)
        if self._call_off.alive:  # asked again: Stop ends the lease, which is not its running out
            return reply
        return Done("cancelled", Usage(self._prompt_tokens, self._tokens), Timings())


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
