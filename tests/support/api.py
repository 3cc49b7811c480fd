"""The API on a loopback port in this process, with the official client."""

import base64
import io
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

from tests.support.files import text_picture
from tests.support.server import free_port
from vlm_demo.api.routes import api_routes
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def png(text="7", size=(64, 48)):
    buffer = io.BytesIO()
    text_picture(text, size).save(buffer, "PNG")
    return buffer.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def text_part(text):
    return {"type": "text", "text": text}


def image_part(data=None, **more):
    url = data if isinstance(data, str) else data_url(png() if data is None else data)
    return {"type": "image_url", "image_url": {"url": url, **more}}


def file_part(path, **more):
    data = data_url(path.read_bytes(), "application/pdf")
    return {"type": "file", "file": {"filename": path.name, "file_data": data, **more}}


def user(*parts):
    return {"role": "user", "content": [text_part(p) if isinstance(p, str) else p for p in parts]}


class Api:
    def __init__(self, runtime, port):
        self.runtime = runtime
        self.port = port
        self.model = runtime.settings.model[0]
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def play(self, backend, monkeypatch):
        self.backend = backend
        chat = replace(self.runtime.chat, backend_for=lambda name: backend)
        monkeypatch.setattr(self.runtime, "chat", chat)
        reason = replace(self.runtime.reason, chat=chat, billion_parameters=lambda name: None)
        monkeypatch.setattr(self.runtime, "reason", reason)
        monkeypatch.setattr(self.runtime.pool, "backend", lambda name: backend)

    def body(self, *parts, **options):
        return {"model": self.model, "messages": [user(*parts or ["Hello?"])], **options}

    def create(self, *parts, **options):
        return self.client.chat.completions.create(**self.body(*parts, **options))

    def say(self, *parts, **options):
        return self.create(*parts, **options).choices[0].message.content

    def post(self, *parts, path="/v1/chat/completions", **options):
        return self.http.post(path, json=self.body(*parts, **options))


def refusal(response, status=400):
    """The error of a response, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


@contextmanager
def api_server(folder, page=False, **settings):
    """Without `page`, the routes alone, which start much sooner."""
    settings = load_settings(port=free_port(), data_dir=folder, reranker="none", **settings)
    with Runtime(settings, keep_copies=True) as runtime:
        serving = _beside_the_page if page else _alone
        with serving(runtime) as port:
            api = Api(runtime, port)
            with api.http, api.client:
                yield api


@contextmanager
def _alone(runtime):
    config = uvicorn.Config(FastAPI(routes=api_routes(runtime)), log_config=None, ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(10)


@contextmanager
def _beside_the_page(runtime):
    from vlm_demo.server.launch import launch_page

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(runtime.settings.data_dir / "uploads"))
        page = launch_page(runtime, api_routes(runtime))
    try:
        yield runtime.settings.port
    finally:
        page.close(verbose=False)
