import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Plan, Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.streams import Action


@pytest.fixture
def chat(scripted, user_files):
    return ChatTask(lambda name: scripted, Planner(user_files, 8), Limits())


def test_cancelling_while_pages_are_opened_never_reaches_the_model(chat, scripted, pdf):
    action, question = Action(), Message("user", "?", (pdf(["a", "b", "c"]),))
    statuses = []
    for event in chat.answer("m", [question], ChatOptions(), {}, action):
        statuses.append(event.text)
        if "page 1" in event.text:
            action.cancel()
    assert statuses[-1] == "Opening page 1 of report.pdf"
    assert scripted.requests == []


def test_a_reader_who_leaves_cancels_the_model(chat, scripted):
    events = chat.answer("m", [Message("user", "?")], ChatOptions(), {}, Action())
    next(event for event in events if isinstance(event, Plan))
    events.close()
    assert scripted.streams[0].cancelled.is_set()


@pytest.mark.parametrize(
    ("question", "system", "cause"),
    [
        (" ", "", "empty"),
        ("x" * 100_001, "", "limit of 100,000"),
        ("Hi", "x" * 100_001, "system prompt"),
        ("caf\udce9", "", "not valid Unicode"),
    ],
    ids=["empty", "long", "long system", "undecodable"],
)
def test_unusable_text_is_refused(chat, question, system, cause):
    with pytest.raises(InputError, match=cause):
        chat.check(question, ChatOptions(system=system))
