"""A small OpenAI-compatible server on loopback, which misbehaves as it is told to."""

import base64
import io
import json
import select
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

HANG = object()  # until the client leaves or the test calls `release`
CUT = object()  # drops the connection in the middle of the stream
USAGE = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 2}}


def delta(content=None, logprobs=None, finish=None, **more):
    scores = {"content": logprobs} if logprobs else None
    choice = {"delta": {"content": content, **more}, "logprobs": scores, "finish_reason": finish}
    return {"choices": [choice]}


def scored(token, logprob=-0.5, others=()):
    rows = [{"token": text, "logprob": score} for text, score in [(token, logprob), *others]]
    return {**rows[0], "bytes": list(token.encode()), "top_logprobs": rows}


def says(*pieces, finish="stop"):
    return [delta("", role="assistant"), *map(delta, pieces), delta(finish=finish), USAGE, "[DONE]"]


def picture_of(part):
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def pictures_in(body):
    return [picture_of(part) for part in body["messages"][-1]["content"] if "image_url" in part]


@dataclass
class Whole:
    """A response that is not a stream."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


class FakeServer(ThreadingHTTPServer):
    """`replies` are used in turn, and the last for ever. One may be a function of the body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.listing = Whole(200, {"data": [{"id": "big", "max_model_len": 9000}, {"id": "small"}]})
        self.replies = [says("An ", "answer.")]
        self.routes = {}  # outside /v1: a path, and a function of the body
        self.bodies, self.authorizations, self.paths = [], [], []
        self.hanging = []
        self._released = threading.Event()

    def release(self):
        self._released.set()


@contextmanager
def fake_server():
    with FakeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.release()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path.endswith("/models"):
            self._respond(self.server.listing)
        else:
            self._route(None)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            self._route(body)
            return
        replies = self.server.replies
        self.server.bodies.append(body)
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        self._respond(reply(body) if callable(reply) else reply)

    def _route(self, body):
        self._respond(self.server.routes.get(self.path, lambda _: Whole(404))(body))

    def _respond(self, reply):
        self.server.paths.append(self.path)
        self.server.authorizations.append(self.headers["Authorization"])
        self.close_connection = True
        with suppress(ConnectionError):
            if reply is HANG:
                self._hang()
            elif isinstance(reply, Whole):
                data = (
                    reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
                ).encode()
                self._begin(reply.status, {"Content-Length": len(data), **reply.headers})
                self.wfile.write(data)
            else:
                self._stream(reply)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, chunks):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for chunk in chunks:
            if chunk is CUT:
                return
            if chunk is HANG:
                self._hang()
                continue
            data = f"data: {chunk if isinstance(chunk, str) else json.dumps(chunk)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _hang(self):
        self.server.hanging.append(self)
        while not self.server._released.is_set():
            if select.select([self.connection], [], [], 0.01)[0]:
                break  # the client has closed the connection
        self.server.hanging.remove(self)
