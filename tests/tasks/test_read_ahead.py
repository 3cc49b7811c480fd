from unittest.mock import Mock

import pytest

from tests.support.files import text_picture
from tests.support.miniatures import miniature
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.read_ahead import ReadAhead, Upcoming
from vlm_demo.tasks.streams import Action

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_vl"])
def test_the_real_question_finds_its_picture_already_read(architecture, tmp_path):
    text_picture("42").save(tmp_path / "a.png")
    model, question = str(miniature(architecture)), "How many?"
    with Runtime(load_settings(engine="fast", device="cpu", max_tokens=2)) as runtime:
        files, options = (
            runtime.files.attach_all([tmp_path / "a.png"]),
            runtime.settings.chat_options,
        )
        runtime.read_ahead.start([Upcoming(model, options)], files, {}, Action()).join()
        message = Message("user", question, files)
        *_, done = runtime.chat.answer(model, [message], options, {}, Action())
    assert done.usage.prompt_tokens - done.usage.cached_tokens < len(question) + 16
    assert done.usage.cached_tokens > 0


def test_a_model_that_is_not_on_disk_is_left_alone():
    chat, is_downloaded = Mock(), Mock(return_value=False)
    upcoming = Upcoming("qwen2-vl-7b", ChatOptions())
    ReadAhead(chat, is_downloaded).start([upcoming], (), {}, Action()).join()
    is_downloaded.assert_called_once_with("qwen2-vl-7b")
    assert not chat.mock_calls
