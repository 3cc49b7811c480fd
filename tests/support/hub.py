"""A stand-in for the Hugging Face Hub on loopback, with an empty cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

COMMIT = "c0ffee00" * 5


class MockHub:
    def __init__(self, cache: Path):
        self.cache = cache
        self.repos = {}  # id -> {file name: bytes}
        self.gated = set()
        self.status = None  # answers every request with this
        self.lists_sizes = True
        self.cut_off = set()  # file names of which only half arrives
        self.held = {}  # file name -> an event that its second half waits for
        self.halfway = threading.Event()
        self.requests = []  # (method, path)

    def add(self, repo, folder, **changes):
        """Publish a folder. `changes` adds files by name, or removes those given as None."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | changes
        self.repos[repo] = {name: data for name, data in files.items() if data is not None}

    def hold(self, name):
        return self.held.setdefault(name, threading.Event())

    def fetched(self):
        paths = (path for method, path in self.requests if method == "GET")
        return [path.split("/", 5)[5] for path in paths if "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if hub.status:
            return self._reply(hub.status)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision = (info or file).groups()[:2] if info or file else (None, None)
        if repo not in hub.repos:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        return self._describe(hub, repo) if info else self._send_file(hub, repo, file[3])

    do_HEAD = do_GET

    def _describe(self, hub, repo):
        files = [
            {"rfilename": name, "size": len(data) if hub.lists_sizes else None}
            for name, data in hub.repos[repo].items()
        ]
        body = json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()
        self._reply(200, length=len(body))
        self.wfile.write(body)

    def _send_file(self, hub, repo, name):
        data = hub.repos[repo].get(name)
        if repo in hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if data is None:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if self.command == "GET" and name in hub.cut_off:
            data = data[: len(data) // 2]
        self._reply(200, headers, len(data))
        if self.command == "GET":
            with suppress(ConnectionError):
                self._send_in_halves(hub, name, data)
        return None

    def _send_in_halves(self, hub, name, data):
        self.wfile.write(data[: len(data) // 2])
        if name in hub.held:
            hub.halfway.set()
            hub.held[name].wait()
        self.wfile.write(data[len(data) // 2 :])

    def _reply(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache: Path):
    """Points the Hub's client at the mock, in this process and in any that it starts."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub = server.hub = MockHub(cache)
    url = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()

    def go_down():
        server.shutdown()
        server.server_close()

    hub.go_down = go_down
    with pytest.MonkeyPatch.context() as patch:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setenv("HF_ENDPOINT", url)
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield hub
        finally:
            for release in hub.held.values():
                release.set()
            go_down()
