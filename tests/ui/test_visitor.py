import weakref
from types import SimpleNamespace

import pytest

from tests.support.files import text_picture
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.ui.saved_work import SavedWork
from vlm_demo.ui.visitor import Sessions

SECRET = "s" * 32


def request(user, page_load):
    return SimpleNamespace(username=user, session_hash=page_load, cookies={})


@pytest.fixture
def sessions(tmp_path):
    with Runtime(load_settings(data_dir=tmp_path)) as runtime:
        yield Sessions(SimpleNamespace(unload=lambda _: None), lambda: SavedWork(runtime, "chat"))


def test_a_reload_finds_its_session_but_another_owner_with_the_same_keys_does_not(sessions):
    mine = sessions.resume(request("ada", "first"), SECRET)
    with mine.run() as action:
        assert action.owner == "user:ada"
        assert sessions.get(request("bob", "first")) is not mine
        assert sessions.resume(request("bob", "second"), SECRET) is not mine
        assert not action.cancelled
    assert sessions.resume(request("ada", "third"), SECRET) is mine


@pytest.mark.parametrize("ending", ["clear", "leave"])
def test_decoded_pictures_are_kept_for_follow_ups_and_no_longer(sessions, tmp_path, ending):
    session, pictures = sessions.get(request("ada", "first")), []
    for name in ("mine.png", "theirs.png"):
        text_picture(name).save(tmp_path / name)
        attachment = session.runtime.files.attach(tmp_path / name, name)
        pictures.append(weakref.ref(session.runtime.files.open(attachment, {}).picture(1, 9999)))
    session.tray.take([str(tmp_path / "mine.png")])
    assert pictures[0]() is not None
    getattr(session, ending)()
    assert [picture() is None for picture in pictures] == [True, False]
