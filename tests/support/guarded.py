"""The page and the API behind their guard, in this process, with a scripted model."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from tests.support.scripted import ScriptedBackend
from tests.support.server import free_port
from vlm_demo.api.routes import api_routes
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.server.launch import close_page, launch_page

PASSWORDS = {"ann": "open:sesame", "bo": "pässword"}
AUTH = [f"{user}:{password}" for user, password in PASSWORDS.items()]
KEY = "sk-right"


@contextmanager
def guarded_server(folder, **settings):
    model = ScriptedBackend()
    settings = load_settings(port=free_port(), data_dir=folder, model=("first",), **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(folder / "uploads"))
        patch.setattr("vlm_demo.backends.local.pool.ModelPool.backend", lambda _, name: model)
        with Runtime(settings, keep_copies=True) as runtime:
            page = launch_page(runtime, api_routes(runtime))
            try:
                yield SimpleNamespace(url=page.local_url, page=page, settings=settings, model=model)
            finally:
                close_page(page)


class Caller(httpx.Client):
    """Does what the page's script does, with cookies of its own."""

    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=30)

    def log_in(self, user="ann", password=None):
        password = PASSWORDS[user] if password is None else password
        return self.post("/login", data={"username": user, "password": password})

    def upload(self, name, content):
        response = self.post("/gradio_api/upload", files={"files": (name, content)})
        return response.raise_for_status().json()[0]

    def join(self, index, data, session="same"):
        event = {"fn_index": index, "data": data, "session_hash": session}
        return self.post("/gradio_api/queue/join", json=event)

    def events(self, session="same"):
        address = f"/gradio_api/queue/data?session_hash={session}"
        with self.stream("GET", address) as stream:
            for line in stream.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))

    def result(self, index, data):
        self.join(index, data).raise_for_status()
        return [event for event in self.events() if event["msg"] == "process_completed"][-1]


def box_with(path):
    return {"text": "", "files": [{"path": path, "meta": {"_type": "gradio.FileData"}}]}


def files_event(page):
    """The event that opens the files in the Chat tab's box, and draws their previews."""
    return next(
        index
        for index, event in page.fns.items()
        if [part.elem_id for part in (*event.inputs, *event.outputs)]
        == ["chat-input", "chat-files"]
    )
