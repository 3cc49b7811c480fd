"""Small helpers for tests that run miniatures through the pool."""

import json
import shutil
import threading
import time

from PIL import Image

from tests.support.miniatures import miniature
from vlm_demo.backends.contract import Picture, PromptTurn, Request
from vlm_demo.core.events import Status, Text
from vlm_demo.core.options import Sampling

PATIENCE_S = 60  # only ever reached by a test that is about to fail


def question(text="Hello?", *, tokens=4, colour=None, **sampling):
    pictures = (Picture(Image.new("RGB", (64, 48), colour)),) if colour else ()
    return Request((PromptTurn("user", (*pictures, text)),), "low", Sampling(tokens, **sampling))


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Text))


def answer(backend, request=None):
    text = text_of(backend.stream(request or question()))
    assert text
    return text


def read_until(stream, wanted):
    """Read up to the first event of a class, or the first status that starts with a string."""
    deadline = time.monotonic() + PATIENCE_S
    for event in stream:
        if isinstance(wanted, str):
            if isinstance(event, Status) and event.text.startswith(wanted):
                return event
        elif isinstance(event, wanted):
            return event
        assert time.monotonic() < deadline, f"still {event}"
    raise AssertionError(f"the stream ended without {wanted}")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def copy_of(architecture, folder):
    return shutil.copytree(miniature(architecture), folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    """Split a checkpoint's weights in two, and return the shards' names."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    weight_map = {key: names[n % 2] for n, key in enumerate(tensors)}
    for name in names:
        part = {key: tensor for key, tensor in tensors.items() if weight_map[key] == name}
        save_file(part, folder / name, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return names


class Gate:
    """Wraps a function so that each call waits, at its start, until the gate is opened."""

    def __init__(self, function, only_if=lambda *_: True):
        self._function, self._only_if = function, only_if
        self.reached, self._opened = threading.Event(), threading.Event()

    def __call__(self, *args, **kwargs):
        if self._only_if(*args):
            self.reached.set()
            assert self._opened.wait(PATIENCE_S)
        return self._function(*args, **kwargs)

    def wait(self):
        assert self.reached.wait(PATIENCE_S)

    def open(self):
        self._opened.set()
