from collections import defaultdict
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.browser import Visit, forget_visits, new_context
from tests.support.files import text_picture
from tests.support.scripted import ScriptedBackend
from tests.support.server import free_port
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime


@pytest.fixture(scope="session")
def contexts(browser):
    return defaultdict(lambda: new_context(browser))


@pytest.fixture
def visit(contexts):
    """Each visit is another person's, with no cookies."""
    visits = []

    def open_page(url, tab="chat", **options):
        visits.append(Visit(contexts[len(visits)], url, tab, **options))
        return visits[-1]

    yield open_page
    for context in contexts.values():
        forget_visits(context)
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


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts one tab with no browser. Every start uses the same data folder."""
    from tests.support.tabs import Started
    from vlm_demo.ui.tabs.chat import ChatTab

    monkeypatch.setattr("vlm_demo.tasks.streams._GATHER_S", 0.005)
    with ExitStack() as stack:

        def start(kind=ChatTab, model=("first", "second")):
            runtime = Runtime(load_settings(data_dir=tmp_path, model=model), keep_copies=True)
            return Started(stack.enter_context(runtime), kind)

        yield start


@pytest.fixture(scope="session")
def page_server(tmp_path_factory):
    """Serves the page in this process, where a test can reach its backends."""
    usual_port = free_port()  # a browser's cache is by address

    @contextmanager
    def serve(backends=None, **settings):
        from vlm_demo.server.launch import close_page, launch_page

        folder = settings.pop("data_dir", None) or tmp_path_factory.mktemp("data")
        port = settings.pop("port", None) or free_port(usual_port)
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


@pytest.fixture(scope="module")
def _served_models():
    return {"first": None, "second": None}


@pytest.fixture
def models(_served_models):
    """New scripted backends behind `url`."""
    second = ScriptedBackend(lambda _: "Another answer.")
    _served_models.update(first=ScriptedBackend(), second=second)
    return _served_models


@pytest.fixture
def model(models):
    return models["first"]


@pytest.fixture(scope="module")
def _module_server(request, page_server, _served_models):
    with page_server(_served_models, **request.module.SETTINGS) as url:
        yield url


@pytest.fixture
def url(_module_server, models):
    """A page with the module's SETTINGS. Each tab that they leave out makes it load faster."""
    return _module_server


@pytest.fixture
def user(request, visit, url):
    """On the first tab."""
    return visit(url, request.module.SETTINGS["tabs"].split(",")[0])


@pytest.fixture
def place(tmp_path):
    """The settings of a server that stops and starts again."""
    return {"data_dir": tmp_path / "data", "port": free_port()}
