import pytest

from tests.support.api import api_server
from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend


@pytest.fixture(scope="package")
def live(tmp_path_factory):
    """Miniature models behind the page's own server."""
    models = tuple(str(miniature(name)) for name in ("qwen2_vl", "llava"))
    folder = tmp_path_factory.mktemp("live")
    with api_server(folder, page=True, model=models, device="cpu", max_tokens=8) as api:
        yield api


@pytest.fixture(scope="package")
def _scripted_server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("scripted"), model=("scripted",)) as api:
        yield api


@pytest.fixture
def api(_scripted_server, monkeypatch):
    """A server whose one model, `api.backend`, is scripted anew for each test."""
    _scripted_server.play(ScriptedBackend(), monkeypatch)
    return _scripted_server
