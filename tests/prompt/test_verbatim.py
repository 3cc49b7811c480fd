import pytest

from tests.support.scripted import ScriptedBackend
from vlm_demo.core.errors import TooLongError
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Planner
from vlm_demo.prompt.verbatim import Said, plan_verbatim


@pytest.fixture
def plan(user_files):
    def run(*messages, system="", **more):
        options = ChatOptions(system=system, detail="low")
        backend = ScriptedBackend()
        return plan_verbatim(Planner(user_files, 8), backend, messages, options, {}, **more)

    return run


def test_files_keep_their_places_and_get_no_labels(plan, picture):
    frames = (picture("1.png"), picture("2.png", (320, 200)))
    (turn,) = plan(Said("user", ("Is ", picture(), " in ", frames, "?"))).request.turns
    assert turn.parts[0::2] == ("Is ", " in ", "?")
    image, clip = turn.parts[1::2]
    assert image.image.size == (640, 480)
    assert ([frame.size for frame in clip.frames], clip.times_s) == ([(640, 480)] * 2, (0, 0.5))


def test_the_system_option_gives_way_to_a_system_message(plan):
    question, own = Said("user", ("Why?",)), Said("system", ("Theirs.",))
    for messages, system in (([question], "Ours."), ([own, question], "Theirs.")):
        turns = plan(*messages, system="Ours.").request.turns
        assert [turn.parts for turn in turns] == [(system,), ("Why?",)]


def test_a_check_ends_a_document_before_its_later_pages_are_read(plan, pdf):
    pictures = []

    def check(so_far):
        pictures.append(sum(not isinstance(part, str) for part in so_far.turns[-1].parts))
        if pictures[-1] == 2:
            raise TooLongError("Too long.")

    with pytest.raises(TooLongError):
        plan(Said("user", (pdf("abcd"), "Why?")), check=check)
    assert pictures == [1, 2]
