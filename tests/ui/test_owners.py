"""What was done for one visitor's file saves time for that visitor, and for nobody else."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.files import text_picture, write_pdf
from tests.support.miniatures import miniature
from vlm_demo.core.events import Done
from vlm_demo.core.messages import Message
from vlm_demo.core.settings import load_settings
from vlm_demo.documents.contents import Contents
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import Upcoming
from vlm_demo.tasks.transcribe.result import TranscribeOptions
from vlm_demo.ui.saved_work import SavedWork
from vlm_demo.ui.visitor import Sessions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    options = {"engine": "fast", "device": "cpu", "max_tokens": 1, "auto_pages": 1}
    with Runtime(load_settings(data_dir=folder, reranker="none", **options)) as runtime:
        yield runtime


def upload(runtime, user, path):
    """In a new tab."""
    sessions = Sessions(SimpleNamespace(unload=lambda _: None), lambda: SavedWork(runtime, "chat"))
    session = sessions.get(SimpleNamespace(username=user, session_hash="tab", cookies={}))
    [card] = session.tray.take([str(path)])
    assert card.indexing is None or card.indexing.wait(60)
    return session, card.attachment


def ask(session, file):
    runtime, model = session.runtime, str(miniature("llava"))
    messages, options = (
        [Message("user", "What is the fee?", (file,))],
        runtime.settings.chat_options,
    )
    with session.run() as action:
        events = runtime.chat.answer(model, messages, options, session.passwords, action)
        return next(event for event in events if isinstance(event, Done))


def test_a_picture_read_at_upload(runtime, tmp_path):
    text_picture("42").save(tmp_path / "a.png")
    (ada, file), (bob, _) = (upload(runtime, user, tmp_path / "a.png") for user in ("ada", "bob"))
    upcoming = [Upcoming(str(miniature("llava")), runtime.settings.chat_options)]
    ada.tray.sync([str(tmp_path / "a.png")])
    ada.read_ahead(upcoming)
    assert ask(bob, file).usage.cached_tokens == 0 < ask(ada, file).usage.cached_tokens
    first, again, other = (
        runtime.files.open(file, each.passwords).picture(1, 9999) for each in (ada, ada, bob)
    )
    assert first is again and first is not other


def test_the_index_of_a_document(runtime, tmp_path):
    path, made = write_pdf(tmp_path / "a.pdf", ["One", "The fee is 250", "Three"]), []
    before = len(runtime.documents.cache.saved())
    with patch("vlm_demo.documents.documents.Contents", wraps=Contents) as contents:
        for user in ("ada", "ada", "bob"):
            ask(*upload(runtime, user, path))
            made.append(contents.call_count)
    assert made == [1, 1, 2]
    assert len(runtime.documents.cache.saved()) == before + 2


def test_a_transcript(runtime, tmp_path):
    path, pages = write_pdf(tmp_path / "a.pdf", ["The fee is 250"]), []
    for user in ("ada", "ada", "bob"):
        session, file = upload(runtime, user, path)
        with session.run() as action:
            options = TranscribeOptions(method="layout")
            *_, page = runtime.transcriber.pages(file, options, session.passwords, action)
        pages.append(page)
    assert "250" in pages[2].markdown
    assert pages[0] is pages[1] and pages[0] is not pages[2]
