import pytest

from tests.support.files import write_video
from tests.support.scans import ScriptedOcr
from tests.support.scripted import ScriptedBackend
from vlm_demo.backends.contract import Picture
from vlm_demo.core.errors import InputError, PasswordError
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.prompt.planning import Planner, share_pages


@pytest.fixture
def plan(user_files):
    def run(*messages, passwords=None, options=None, **spec):
        options = options or ChatOptions(Sampling(max_tokens=50))
        backend = ScriptedBackend(**spec)
        steps = Planner(user_files, 8).plan(backend, messages, options, passwords or {})
        try:
            while True:
                next(steps)
        except StopIteration as finished:
            return finished.value

    return run


def user(text, *attachments):
    return Message("user", text, attachments)


def said(text):
    return Message("assistant", text)


def pages_of(plan):
    return [(view.file, view.page) for view in plan.views]


def numbered(count):
    return [f"Sheet {number}" for number in range(1, count + 1)]


def test_one_picture_and_a_question_get_nothing_added(plan, picture):
    result = plan(user("How many?", picture()))
    (turn,) = result.request.turns
    assert isinstance(turn.parts[0], Picture)
    assert turn.parts[1:] == ("How many?",)
    assert result.notes == ()


def test_several_files_are_labelled_by_name(plan, picture):
    result = plan(user("Which?", picture("a.png"), picture("b.png")))
    assert result.prepared.prompt == "[user]a.png:\n<picture>\nb.png:\n<picture>\nWhich?"


def test_a_later_picture_stays_in_its_own_turn_and_leaves_the_first_unchanged(plan, picture):
    result = plan(user("Colour?", picture("a.png")), said("Red."), user("Now?", picture("b.png")))
    assert result.prepared.prompt == (
        "[user]<picture>Colour?\n[assistant]Red.\n"
        "[user]Here is a new, different image, b.png:\n<picture>\nLook at the new image. Now?"
    )


def test_a_one_picture_model_gets_only_the_newest_and_says_so(plan, picture):
    messages = user("Colour?", picture("red.png")), said("Red."), user("Now?", picture("blue.png"))
    result = plan(*messages, single_picture=True)
    assert pages_of(result) == [("blue.png", 1)]
    assert result.notes[0].startswith("Left out red.png")


def test_a_page_goes_as_a_picture_with_its_text_unless_pictures_only(plan, pdf):
    question = user("Total?", pdf(numbered(3), pages="2"))
    assert plan(question).prepared.prompt == (
        "[user]report.pdf, page 2:\n<picture>\nText on this page:\nSheet 2\n\nTotal?"
    )
    bare = plan(question, options=ChatOptions(pictures_only=True))
    assert bare.prepared.prompt == "[user]report.pdf, page 2:\n<picture>\nTotal?"


def test_a_page_with_no_text_layer_is_still_sent(plan, pdf, monkeypatch):
    ScriptedOcr(monkeypatch)
    assert (
        plan(user("Total?", pdf(["7"], as_pictures=True))).prepared.prompt.count("<picture>") == 1
    )


def test_with_no_pick_a_short_document_is_read_whole(plan, pdf):
    result = plan(user("Total?", pdf(numbered(8))))
    assert [view.page for view in result.views] == list(range(1, 9))
    assert result.notes == ()


def test_pages_past_the_context_are_dropped_whole_and_named(plan, pdf):
    result = plan(user("Total?", pdf(numbered(20), pages="3-20")), context_tokens=400)
    assert [view.page for view in result.views] == [3, 4, 5]
    assert result.prepared.prompt_tokens <= 350
    assert result.notes == (
        "Left out pages 6–20 of report.pdf: no room in the model's context of 400 tokens.",
    )


def test_every_invoice_is_used_or_listed(plan, pdf):
    invoices = [pdf([f"Total {number}"], f"{number}.pdf") for number in range(5)]
    assert len(plan(user("List each total", *invoices)).views) == 5
    tight = plan(user("List each total", *invoices), context_tokens=400)
    assert [view.file for view in tight.views] == ["0.pdf", "1.pdf", "2.pdf"]
    assert [note.split(":")[0] for note in tight.notes] == ["Left out 3.pdf", "Left out 4.pdf"]


def test_a_long_file_does_not_push_out_a_short_one(plan, pdf, picture):
    result = plan(user("Compare", pdf(numbered(9), pages="1-9"), picture()), context_tokens=400)
    assert pages_of(result) == [("report.pdf", 1), ("report.pdf", 2), ("chart.png", 1)]


def test_a_text_layer_too_long_for_the_context_gives_way_to_the_picture(plan, pdf):
    result = plan(user("Total?", pdf(["word " * 600])), context_tokens=400)
    assert result.prepared.prompt == "[user]<picture>Total?"
    assert result.notes == ("Left out the text layer of report.pdf: it does not fit.",)


def test_old_turns_go_before_the_document_that_is_being_discussed(plan, picture):
    history = [user("First?", picture()), said("one " * 100)]
    history += [user("Second?"), said("two " * 200), user("Third?"), said("Three.")]
    result = plan(*history, user("Fourth?"), context_tokens=400)
    assert result.prepared.prompt.startswith("[user]<picture>Second?")
    assert result.notes[0].startswith("Left out the first question and its answer")


def test_the_last_turn_is_kept_even_when_pages_could_fill_the_context(plan, pdf):
    history = user("Total?", pdf(numbered(9), pages="1-9")), said("sum " * 60)
    result = plan(*history, user("Why?"), context_tokens=400)
    assert "sum sum" in result.prepared.prompt
    assert len(result.views) == 2


def test_an_unanswered_question_is_dropped_but_hands_on_its_files(plan, picture):
    result = plan(user("Stopped", picture()), user("Again"))
    assert result.prepared.prompt == "[user]<picture>Again"


def test_frames_that_do_not_fit_are_named_and_the_rest_span_the_video(plan, user_files, tmp_path):
    video = user_files.attach(write_video(tmp_path / "v.mp4", "abcdefgh"), "v.mp4")
    result = plan(user("What?", video), context_tokens=400)
    times = [view.time_s for view in result.views]
    assert len(times) == 3
    assert times[0] < 1.5 < times[1] < 6.5 < times[2]
    assert result.notes[0].startswith("Left out the frames of v.mp4 at 0:0")


def test_a_scaled_photo_is_mentioned_once(plan, picture):
    question = user("What?", picture("photo.jpg", (4032, 3024)))
    (note,) = plan(question).notes
    assert note.startswith("Scaled photo.jpg from 4032×3024 to 1024×768 pixels; small text")
    assert plan(question, said("Text."), user("More?")).notes == ()


def test_a_very_long_picture_is_cut_into_parts_as_far_as_they_fit(plan, picture):
    question = user("What?", picture("long.png", (690, 15420)))
    assert len(plan(question).views) == 8
    tight = plan(question, context_tokens=400)
    assert len(tight.views) == 2
    assert "unreadable" in tight.notes[-1]


def test_a_question_or_a_picture_that_cannot_fit_is_refused(plan, picture):
    with pytest.raises(InputError, match=r"500 tokens.*shorten"):
        plan(user("word " * 500), context_tokens=400)
    with pytest.raises(InputError, match=r"chart\.png does not fit"):
        plan(user("word " * 300, picture()), context_tokens=400)


def test_an_earlier_file_that_has_gone_does_not_end_the_conversation(plan, picture, tmp_path):
    first = user("What?", picture("gone.png"))
    (tmp_path / "gone.png").unlink()
    result = plan(first, said("Text."), user("More?"))
    assert result.views == ()
    assert "gone.png" in result.notes[0]


def test_one_users_password_does_not_open_the_file_for_another(plan, pdf):
    locked = pdf(["Secret 9"], password="pw")
    assert "Secret 9" in plan(user("?", locked), passwords={locked.digest: "pw"}).prepared.prompt
    with pytest.raises(PasswordError):
        plan(user("?", locked))


def test_higher_detail_is_offered_only_where_it_changes_something(plan, picture):
    assert plan(user("?", picture())).higher_detail == "high"
    assert plan(user("?", picture()), options=ChatOptions(detail="high")).higher_detail is None
    assert plan(user("?", picture()), details=("low",)).higher_detail is None
    assert plan(user("No picture")).higher_detail is None


@pytest.mark.parametrize(
    ("counts", "shares"), [([100], [8]), ([2, 100], [2, 6]), ([9] * 10, [1] * 10), ([], [])]
)
def test_pages_are_shared_among_files(counts, shares):
    assert share_pages(counts, 8) == shares
