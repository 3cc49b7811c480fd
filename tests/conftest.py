import gc
import os
import shutil
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.support.files import text_picture, write_pdf
from tests.support.scripted import ScriptedBackend
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import FileStore
from vlm_demo.media.pdf.workers import WorkerPool
from vlm_demo.prompt.files import Files, pick_pages

# The probe takes longer than most tests do, so it runs only where engines are the subject.
PROBING = [Path(__file__).parent / name for name in ("backends", "diagnostics")]

# Property tests try the same examples on every run, however busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    # The developer's own settings must not reach the tests.
    for name in [name for name in os.environ if name.startswith("VLM_DEMO_")]:
        del os.environ[name]
    os.environ["VLM_DEMO_RERANKER"] = "none"  # only tests marked `real` may download it
    os.environ["VLM_DEMO_EMBEDDER"] = "none"  # or this
    os.environ["VLM_DEMO_DOCLING"] = "none"  # or this
    os.environ.update(VLM_DEMO_READER="none", VLM_DEMO_CHECK_PICTURES="0")  # OCR takes a second
    # As `serve` does: Gradio would compute statistics after every event.
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_ANALYTICS_CACHE_FREQUENCY="9" * 18)
    # Each full collection walks all of torch and Gradio, which takes half a second.
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(scope="session", autouse=True)
def _private_data_folder(tmp_path_factory):
    os.environ["VLM_DEMO_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("real") or item.get_closest_marker("browser"):
            item.add_marker(pytest.mark.slow)
    yield  # -m and -k choose here
    # Files with slow tests start first, so that the workers end together, on quick ones.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    if on_gpu := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if not torch.cuda.is_available():
            config.hook.pytest_deselected(items=on_gpu)
            items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, so that it covers fixtures of every scope and the processes that they start."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(item.path.is_relative_to, PROBING)):
            patch.setenv("VLM_DEMO_PROBE", "0")
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # what the tests have imported stays


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each load and unload of a model collects garbage, through all that earlier files imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _lasting_pdf_workers():
    """They are slow to start, so all readers share them. `make_reader`'s have their own."""
    with ExitStack() as pools, pytest.MonkeyPatch.context() as patch:

        @cache
        def lent(job_seconds):
            pool = pools.enter_context(closing(WorkerPool(job_seconds)))
            return SimpleNamespace(run=pool.run, close=lambda: None)

        patch.setattr("vlm_demo.media.reader.WorkerPool", lent)
        yield


@pytest.fixture(scope="session")
def user_files():
    files = Files(FileStore(None), Limits())
    yield files
    files.close()


@pytest.fixture
def scripted():
    return ScriptedBackend()


@pytest.fixture
def picture(tmp_path, user_files):
    def make(name="chart.png", size=(640, 480)):
        text_picture(name, size).save(tmp_path / name)
        return user_files.attach(tmp_path / name, name)

    return make


@pytest.fixture
def pdf(tmp_path, user_files):
    def make(texts, name="report.pdf", pages=None, **options):
        write_pdf(tmp_path / name, texts, **options)
        attachment = user_files.attach(tmp_path / name, name, options.get("password"))
        return pick_pages(attachment, pages) if pages else attachment

    return make


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    installed = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or installed,  # None: Playwright's own
            args=[
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-gpu",
                "--disable-smooth-scrolling",
                "--renderer-process-limit=1",  # a new page finds its scripts compiled
                "--js-flags=--max-opt=1 --min-semi-space-size=64",  # no page lives long
            ],
        )
        yield chromium
        chromium.close()
