from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from tests.support.browser import Visit
from tests.support.files import text_picture
from tests.support.scripted import ScriptedBackend
from tests.support.server import free_port, serving
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import load_settings
from vlm_demo.media.reader import MediaReader
from vlm_demo.runtime import Runtime


@pytest.fixture
def visit(browser):
    visits = []

    def open_page(url, tab="chat", **options):
        visits.append(Visit(browser, url, tab, **options))
        return visits[-1]

    yield open_page
    for opened in visits:
        opened.page.context.close()
    assert [problem for opened in visits for problem in opened.problems] == []


@pytest.fixture
def chart(tmp_path):
    text_picture("42").save(tmp_path / "chart.png")
    return tmp_path / "chart.png"


@pytest.fixture
def backends(monkeypatch):
    backends = defaultdict(ScriptedBackend)
    monkeypatch.setattr("vlm_demo.backends.local.pool.ModelPool.backend", lambda _, n: backends[n])
    return backends


@pytest.fixture(scope="session")
def _lasting_reader():
    """Its PDF workers outlive each runtime, since they are slow to start."""
    with closing(MediaReader(Limits())) as reader:
        yield SimpleNamespace(open=reader.open, close=lambda: None)


@pytest.fixture
def start(tmp_path, monkeypatch, _lasting_reader):
    """Starts one tab with no browser. Every start uses the same data folder."""
    from tests.support.tabs import Started
    from vlm_demo.ui.tabs.chat import ChatTab

    monkeypatch.setattr("vlm_demo.prompt.files.MediaReader", lambda _: _lasting_reader)
    monkeypatch.setattr("vlm_demo.tasks.streams._GATHER_S", 0.005)
    with ExitStack() as stack:

        def start(kind=ChatTab, model=("first", "second")):
            runtime = Runtime(load_settings(data_dir=tmp_path, model=model), keep_copies=True)
            return Started(stack.enter_context(runtime), kind)

        yield start


@pytest.fixture(scope="session")
def page_server(tmp_path_factory):
    """Serves the page in this process, where a test can reach its backends."""

    @contextmanager
    def serve(backends=None, **settings):
        from vlm_demo.server.launch import close_page, launch_page

        folder = settings.pop("data_dir", None) or tmp_path_factory.mktemp("data")
        port = settings.pop("port", None) or free_port()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRADIO_TEMP_DIR", str(folder / "uploads"))
            if backends:
                settings["model"] = tuple(backends)
                lookup = "vlm_demo.backends.local.pool.ModelPool.backend"
                patch.setattr(lookup, lambda _, name: backends[name])
            settings = load_settings(port=port, data_dir=folder, **settings)
            with Runtime(settings, keep_copies=True) as runtime:
                page = launch_page(runtime)
                try:
                    yield page.local_url
                finally:
                    close_page(page)

    return serve


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """`python app.py` as a new user on a CPU would start it."""
    with serving(tmp_path_factory.mktemp("real"), "--device", "cpu") as (url, _):
        yield url
