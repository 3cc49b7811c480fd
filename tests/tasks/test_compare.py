from contextlib import closing

import pytest

from tests.support.fake_server import fake_server
from tests.support.files import write_video
from tests.support.scripted import ScriptedBackend, prompt_of
from tests.support.served_models import as_vllm
from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import ModelError, TooLongError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.prompt.planning import Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.compare import Comparison
from vlm_demo.tasks.conversation import SentFile, Side, Turn
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action


@pytest.fixture
def compare(user_files):
    def run(a, b, *attachments, in_turn=False, action=None):
        def backend_for(name):
            if backend := {"a": a, "b": b}[name]:
                return backend
            raise ModelError("It is gated.")

        sides = tuple(Side(ChatOptions(Sampling(50)), Reply(name)) for name in "ab")
        turn = Turn("?", sides, tuple(SentFile(file, 0) for file in attachments), in_turn=in_turn)
        chat = ChatTask(backend_for, Planner(user_files, 8), Limits())
        steps = Comparison(chat, turn, {}, action or Action()).advance()
        run.overlapped = any([all(s.reply.text and not s.reply.done for s in sides) for _ in steps])  # noqa: C419
        return [side.reply for side in sides]

    return run


def test_both_sides_get_only_the_pages_that_both_have_room_for(compare, pdf):
    roomy, tight = compare(ScriptedBackend(), ScriptedBackend(context_tokens=400), pdf("abcdef"))
    assert [used.page for used in roomy.pages] == [1, 3, 5]
    assert roomy.pages == tight.pages
    assert (
        roomy.notes[0]
        == "Left out pages 2, 4, 6 of report.pdf: the two sides do not both have room."
    )


def test_when_a_server_takes_fewer_pages_the_other_side_answers_from_those(compare, pdf):
    with fake_server() as server:
        as_vllm(server, 16_384, lambda _: 5000)
        with closing(ModelRouter(Catalog.load(), Settings(server=server.url))) as pool:
            local, served = compare(ScriptedBackend(), pool.backend("big"), pdf("abcdef"))
    assert (local.text, served.text) == ("An answer.", "3")
    assert local.pages == served.pages and len(local.pages) == 3
    assert not any("more pages" in note for note in local.notes)


@pytest.mark.parametrize("ending", ["stop", "failure"])
def test_a_finished_answer_stands_if_writing_it_again_comes_to_nothing(compare, pdf, ending):
    def takes_three_pages(request):
        return [TooLongError("No room.")] if prompt_of(request).count("<picture>") > 3 else "Few."

    def answers_once(_):
        if len(local.requests) == 1:
            return "From all six."
        if ending == "stop":
            action.cancel()
        return ["Half", ModelError("It ran out of memory.")]

    local, action = ScriptedBackend(answers_once), Action()
    server = ScriptedBackend(takes_three_pages, engine="server")
    kept, served = compare(local, server, pdf("abcdef"), action=action)
    assert len(local.requests) == 2
    assert (kept.text, kept.answered, len(kept.pages)) == ("From all six.", True, 6)
    assert "more pages than the other side" in kept.notes[-1]
    assert served.text == "Few."


def test_both_sides_get_the_same_frames(compare, user_files, tmp_path):
    video = user_files.attach(write_video(tmp_path / "v.mp4", "abcd"), "v.mp4")
    many, few = compare(ScriptedBackend(), ScriptedBackend(max_frames=2), video)
    assert many.pages == few.pages
    assert len(many.pages) == 2


def test_a_model_that_cannot_open_leaves_the_other_standing(compare, picture):
    failed, standing = compare(None, ScriptedBackend(), picture())
    assert (str(failed.error), standing.text) == ("It is gated.", "An answer.")


@pytest.mark.parametrize("in_turn", [False, True])
def test_sides_stream_together_unless_they_must_take_turns(compare, in_turn):
    a, b = (ScriptedBackend(lambda _: "word " * 30, delay_s=0.02) for _ in "ab")
    assert all(reply.answered for reply in compare(a, b, in_turn=in_turn))
    assert compare.overlapped is not in_turn
