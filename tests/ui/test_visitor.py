from types import SimpleNamespace

import pytest

from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.ui.chat.session import ChatSession
from vlm_demo.ui.visitor import Sessions

SECRET = "s" * 32


def request(user, page_load):
    return SimpleNamespace(username=user, session_hash=page_load, cookies={})


@pytest.fixture
def sessions(tmp_path):
    with Runtime(load_settings(data_dir=tmp_path)) as runtime:
        yield Sessions(SimpleNamespace(unload=lambda _: None), lambda: ChatSession(runtime))


def test_a_reload_finds_its_session_but_another_owner_with_the_same_keys_does_not(sessions):
    mine = sessions.resume(request("ada", "first"), SECRET)
    with mine.run() as cancellation:
        assert cancellation.owner == "user:ada"
        assert sessions.get(request("bob", "first")) is not mine
        assert sessions.resume(request("bob", "second"), SECRET) is not mine
        assert not cancellation.cancelled
    assert sessions.resume(request("ada", "third"), SECRET) is mine
