"""What runs inside a lease: takes requests from the server's process and sends events back.

A lease's arguments are fixed when it begins, but a later stage's request depends on an earlier
answer, so the two processes talk over a socket.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection

from vlm_demo.backends.contract import Backend, Request, Stream
from vlm_demo.backends.progress import POLL_S
from vlm_demo.backends.stream import Arrival
from vlm_demo.core.errors import ModelError, VlmDemoError, first_line


@dataclass(frozen=True)
class Start:
    number: int
    model: str
    request: Request


@dataclass(frozen=True)
class Cancel:
    number: int


Command = Start | Cancel | None  # None ends the lease


def serve(backend_for: Callable[[str], Backend], address: str, seconds: int) -> None:
    """Returns when told to, or when the time is up, with nothing left running on the GPU."""
    deadline = time.monotonic() + seconds
    with Client(address) as connection:
        answers = _Answers(connection, backend_for)
        try:
            while time.monotonic() < deadline:
                if not connection.poll(POLL_S):
                    continue
                if (command := connection.recv()) is None:
                    break
                answers.obey(command)
        except (EOFError, OSError):
            pass  # the server has gone
        finally:
            answers.close()


class _Answers:
    def __init__(self, connection: Connection, backend_for: Callable[[str], Backend]) -> None:
        self._connection = connection
        self._backend_for = backend_for
        self._sending = threading.Lock()
        self._streams: dict[int, Stream] = {}
        self._relays: list[threading.Thread] = []
        self._closed = False

    def obey(self, command: Start | Cancel) -> None:
        if isinstance(command, Cancel):
            if stream := self._streams.get(command.number):
                stream.cancel()
            return
        # Started here, so that a Cancel that follows finds the stream.
        try:
            stream = self._backend_for(command.model).stream(command.request)
        except Exception as error:
            stream, failure = None, _explained(command.model, error)
        if stream is None:
            relay = threading.Thread(target=self._send, args=(command.number, failure))
        else:
            self._streams[command.number] = stream
            relay = threading.Thread(target=self._relay, args=(command, stream))
        # Never sent from this thread: it must keep reading, or both sides could wait to write.
        self._relays.append(relay)
        relay.start()

    def close(self) -> None:
        self._closed = True  # or a lease that ran out would look like the user's Stop
        for stream in list(self._streams.values()):
            stream.cancel()
        for relay in self._relays:
            relay.join()

    def _relay(self, start: Start, stream: Stream) -> None:
        try:
            for event in stream:
                self._send(start.number, event)
        except Exception as error:
            self._send(start.number, _explained(start.model, error))
        finally:
            del self._streams[start.number]

    def _send(self, number: int, reply: Arrival) -> None:
        """An error travels as a value, as ZeroGPU drops a raised one's message."""
        with self._sending, suppress(OSError):
            if not self._closed:
                self._connection.send((number, reply))


def _explained(model: str, error: Exception) -> VlmDemoError:
    if isinstance(error, VlmDemoError):
        return error
    return ModelError(f"{model} failed: {first_line(error)}; try again.")
