"""A small model: values read one at a time, and a summary that is choosy about its chain."""

import math
from dataclasses import replace

import pytest

from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.events import Token
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason import revisions
from vlm_demo.tasks.reason.prompts import GUIDED_STEPS, Prompts
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.streams import Action

OPTIONS = ReasonOptions("small", "small", ChatOptions(), Prompts(), {})
SUM = "What is the sum of May and June?"
LOOKUP = "Which month is best?"


class SmallModel(ScriptedBackend):
    """`says` maps words of a request to a one-word answer and its probability, or None."""

    def __init__(self, files, picture):
        super().__init__(lambda request: self._said(request)[0])
        self.says = {"value of May?": (" 12", 0.9), "value of June?": (" 30", 0.9)}
        self.own, self.picture = (" 17", 0.1), picture
        self.task = ReasonTask(ChatTask(lambda _: self, Planner(files, 8), Limits()), lambda _: 0.5)

    def _said(self, request):
        text = request.answer_prefix.split("\n")[-1] or prompt_of(request)
        if text.endswith(("shows", "that", ",")):
            return " something.", 0.5
        return next((said for words, said in self.says.items() if words in text), self.own)

    def stream(self, request):
        stream, probability = super().stream(request), self._said(request)[1]
        stream._events = (
            replace(event, logprob=math.log(probability)) if isinstance(event, Token) else event
            for event in stream._events
            if probability or not isinstance(event, Token)
        )
        return stream

    def ask(self, question, **new):
        return self.finish(new_run(Message("user", question, (self.picture,)), OPTIONS, **new))

    def finish(self, run):
        list(self.task.advance(run, OPTIONS, Action()))
        assert not any(reply.error for reply in run.replies)
        return run


@pytest.fixture
def model(user_files, picture):
    return SmallModel(user_files, picture())


@pytest.mark.parametrize("probability", [0.1, None])
def test_the_model_reads_and_the_summary_gives_our_sum(model, probability):
    model.own = (" 17", probability)
    run = model.ask(f"{SUM}\nAnswer with one number.")
    working = ["The value of May is 12.", "The value of June is 30.", "12 + 30 = 42."]
    assert [step.content for step in run.chains[0].steps] == working
    assert run.summary.text == "42\n\n" + " ".join(working)
    assert (run.direct.text, run.answer, run.agree) == ("17", "42", False)


@pytest.mark.parametrize(
    ("question", "own", "june"),
    [
        (SUM, (" 42", 0.95), (" 30", 0.9)),
        (SUM, (" Summer", 0.1), (" 30", 0.9)),
        (SUM, (" 17", 0.1), (" Sunny", 0.9)),
        (SUM, (" 17", 0.1), (" 12", 0.9)),
        ("Is May bigger than June?", (" No", 0.6), (" 30", 0.1)),
    ],
    ids=["printed", "wants words", "no number", "one value twice", "guessed"],
)
def test_what_only_sounds_like_a_calculation_is_reasoned_in_prose(model, question, own, june):
    model.own, model.says = own, {"value of May?": (" 12", 0.2), "value of June?": june}
    assert [step.title for step in model.ask(question).chains[0].steps] == list(GUIDED_STEPS)


def test_the_sum_follows_an_edited_value(model):
    run = revisions.edited(model.ask(SUM), revisions.Place(0, 0), "May 2019 is 20.")
    assert run.chains[0].steps[-1].content == "20 + 30 = 50."
    assert model.finish(revisions.summarised(run, OPTIONS)).answer == "50"
    model.says["value of June?"] = (" 31", 0.9)
    assert model.finish(revisions.continued(run, revisions.Place(0, 0), OPTIONS)).answer == "51"


def test_a_flagged_sum_in_a_reading_counts_at_its_right_value(model):
    wrong = "The value of June is 300 + 10 = 320."
    run = revisions.edited(model.ask(SUM), revisions.Place(0, 1), wrong)
    assert model.finish(revisions.summarised(run, OPTIONS)).answer == "322"


def test_a_changed_step_takes_the_old_conclusion_with_it(model):
    first, place = model.ask(LOOKUP), revisions.Place(0, 1)
    assert first.chains[0].steps[-1].content == "Therefore, the answer is 17."
    for run in (revisions.edited(first, place, "June is best."), revisions.deleted(first, place)):
        assert not any("17" in step.content for step in run.chains[0].steps)


def test_an_edited_sum_is_read_and_not_redone(model):
    model.says["Answer:"] = (" 18", 0.3)
    run = revisions.edited(model.ask(SUM), revisions.Place(0, 2), "30 - 12 = 18")
    assert model.finish(revisions.summarised(run, OPTIONS)).answer == "18"


@pytest.mark.parametrize(
    ("own", "drawn", "answer"),
    [(0.9, 0.99, "May"), (0.3, 0.4, "May"), (0.3, 0.8, "June"), (None, None, "June")],
)
def test_the_models_own_prose_wins_only_where_it_is_unsure_without_it(model, own, drawn, answer):
    model.own, model.says = (" May", own), {"Answer:": (" June", drawn)}
    run = model.ask(LOOKUP)
    assert run.answer == answer
    assert ('The chain points to "June"' in run.summary.text) == (answer == "May")


@pytest.mark.parametrize(
    ("question", "answer"), [("What was it in May?", "2650"), ("What is the median?", "3100")]
)
def test_an_unsure_number_stands_unless_it_needed_working_out(model, question, answer):
    model.own, model.says = (" 2650", 0.01), {"Answer:": (" 3100", 0.8)}
    assert model.ask(question).answer == answer


def test_a_persons_chain_is_followed_even_when_the_model_goes_on_from_it(model):
    model.own, model.says = (" May", 0.99), {"Answer:": (" June", 0.4)}
    run = model.ask(LOOKUP, given="Look: June has the tallest bar.")
    assert (run.answer, run.agree) == ("June", False)
    assert "June has the tallest bar." in model.requests[-1].answer_prefix
    assert model.finish(revisions.continued(run, revisions.Place(0, 0), OPTIONS)).answer == "June"


def test_a_wrong_sum_is_not_copied_into_the_summary(model):
    model.says = {"Answer:": (" 52", 0.9)}
    run = model.ask("How many in all?", given="Add: 12 + 30 = 52")
    assert run.answer == "42"
    assert "12 + 30 is 42, not 52." in run.summary.text


def test_a_reason_is_started_for_the_model_when_no_step_gives_the_answer(model):
    run = model.ask(LOOKUP, given="Months: Twelve.")
    assert run.summary.text == "17\n\nAccording to the picture, something."


def test_the_same_number_with_a_unit_is_no_disagreement(model):
    model.own, model.says = (" 4 million tonnes", 0.9), {"Answer:": (" 4", 0.2)}
    assert model.ask("How much?").summary.text == "4\n\nAccording to the picture, something."


def test_a_rambling_conclusion_gives_way_to_a_fresh_look(model):
    model.own, model.says = (" May", 0.1), {"Answer:": (" and so" * 40, 0.99)}
    assert model.ask(LOOKUP).answer == model.ask(LOOKUP, given="Look: Months.").answer == "May"


def test_an_open_question_gets_sentences(model):
    model.says = {"In summary": (" It rained. The road is wet. And more.", 0.1)}
    assert model.ask("Why is the road wet?").summary.text == "It rained. The road is wet."


@pytest.mark.parametrize("first", ["12", "12 (that is may)"])
def test_a_wrong_result_is_corrected_whatever_words_its_sum_holds(model, first):
    model.own = (" 52", 0.9)
    run = model.ask("How many bikes?", given=f"Add: {first} + 30 = 52.")
    slip = f"{first} + 30 is 42, not 52."
    assert run.summary.text == f"42\n\nThe chain has a slip in its arithmetic: {slip}"
