"""A small model: a formula over the picture's values, and a summary that rereads them."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.charts import bar_chart
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.events import Token
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.ocr import OcrError
from vlm_demo.documents.values import labelled_values
from vlm_demo.prompt.planning import Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason import revisions
from vlm_demo.tasks.reason.formula import worked
from vlm_demo.tasks.reason.outline import mentions
from vlm_demo.tasks.reason.prompts import GUIDED_STEPS, Prompts
from vlm_demo.tasks.reason.report import reason_record
from vlm_demo.tasks.reason.steps import Step
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.streams import Action

OPTIONS = ReasonOptions("small", "small", ChatOptions(), Prompts(), {})
GAP = "How much higher is June than March?"
IN_WORDS = "What is this chart about?"
FIRST = revisions.Place(0, 0)
TWO = {"2021": [120, 90], "2022": [185, 200], "2023": [240, 75]}, ("Bikes", "Tandems")


class SmallModel(ScriptedBackend):
    """`says` maps words of a request to a one-word answer and its probability, or None."""

    def __init__(self):
        super().__init__(lambda request: self._said(request)[0])
        self.says = {"value of June?": (" 310", 0.9), "value of March?": (" 120", 0.9)}
        self.own = (" 17", 0.1)

    def _said(self, request):
        text = request.answer_prefix.split("\n")[-1] or prompt_of(request)
        if text.endswith(("shows", ",")):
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


class Reader(SmallModel):
    """With a chart before it, whose words are known without OCR."""

    def __init__(self, files, path):
        super().__init__()
        self.files, self.path, self.billions = files, path, 0.5
        chat = ChatTask(lambda _: self, Planner(files, 8), Limits())
        self.task = ReasonTask(chat, lambda _: self.billions)
        self.show()

    def show(self, *table, **options):
        picture, self.words = bar_chart(*table, **options)
        picture.save(self.path)
        self.picture = self.files.attach(self.path, self.path.name)

    def ask(self, question, **new):
        return self.finish(new_run(Message("user", question, (self.picture,)), OPTIONS, **new))

    def edit(self, run, content, place=FIRST):
        return self.finish(revisions.summarised(revisions.edited(run, place, content), OPTIONS))

    def finish(self, run):
        list(self.task.advance(run, OPTIONS, Action()))
        assert not any(reply.error for reply in run.replies)
        return run


@pytest.fixture
def model(user_files, tmp_path, monkeypatch):
    reader = Reader(user_files, tmp_path / "chart.bmp")
    monkeypatch.setattr(Documents, "words", lambda *_: reader.words)
    monkeypatch.setattr(ChatTask, "verify", lambda *_, **__: iter(()))
    return reader


def contents(run):
    return [step.content for step in run.chains[0].steps]


@pytest.mark.parametrize("probability", [0.1, None])
def test_the_values_are_read_and_the_summary_gives_our_result(model, probability):
    model.own = (" 17", probability)
    run = model.ask(f"{GAP}\nAnswer with one number.")
    assert contents(run) == ["June: 310", "March: 120", "A - B: 310 − 120 = 190."]
    assert run.summary.text == "190\n\nFrom the picture: June: 310. March: 120. 310 − 120 = 190."
    assert (run.direct.text, run.answer, run.agree) == ("17", "190", False)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Subtract June from March", "-190"),
        ("Subtract June from 100", "-210"),
        ("How much lower is March than June?", "190"),
        ("What is the difference between March and June?", "190"),
        ("What is the percentage increase from March to May?", "100%"),
        ("What's the ratio of the largest bar to the second largest?", "1.127"),
        ("What is the sum of the two smallest bars?", "305"),
        ("What is the average from March to May?", "181.667"),
        ("What is the median?", "240"),
        ("What is the percentage decrease from May to March?", "50%"),
        ("By what percent did rentals decrease from May to March?", "50%"),
        ("What percent lower is March than May?", "50%"),
        ("What is the increase in May compared to March?", "120"),
        ("What is the decrease to March from May?", "120"),
        ("What is the 4th largest value?", "185"),
        ("How many months had more than 200 rentals?", "3"),
        ("Which is higher, July or June?", "June"),
        ("Which month had the fewest rentals?", "March"),
        ("How many rentals were there in April?", "185"),
        ("Wie viel höher ist June als March?", "190"),
        ("¿Cuál es el promedio de May y July?", "257.5"),
        ("Чему равна сумма April и May?", "425"),
        ("June和March的差是多少？", "190"),
    ],
)
def test_a_question_is_calculated_in_its_own_order_and_language(model, question, answer):
    run = model.ask(question)
    assert run.answer == run.chains[0].answer == answer
    assert not any(step["problems"] for step in reason_record(run).data["chains"][0]["steps"])


def test_a_sure_guess_does_not_replace_the_sum_of_some_ranks(model):
    model.own = (" 10", 0.9)
    assert model.ask("What is the sum of the two smallest bars?").answer == "305"


def test_the_summary_quotes_no_step_that_gives_another_number(model):
    model.own = (" 10", 0.9)
    run = model.ask(IN_WORDS, given="Read the values: It is 100.")
    assert run.summary.text == "10\n\nA fresh look at the picture gives 10."


def test_a_rise_below_zero_is_explained_as_a_fall(model):
    run = model.ask("How much did rentals increase from May to March?")
    assert run.answer == "-120" and run.summary.text.endswith("That is a fall of 120.")


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("How many tandems were rented in 2022?", "200"),
        ("What is the sum of bikes and tandems in 2021?", "210"),
        ("What is the average of the red bars?", "121.667"),
        ("In which year were the fewest tandems rented?", "2023"),
        ("Which is the largest in 2022?", "Tandems"),
        ("Which year has the smallest gap between bikes and tandems?", "2022"),
    ],
)
def test_a_series_is_named_by_its_legend_or_its_colour(model, question, answer):
    model.show(*TWO)
    assert model.ask(question).answer == answer


def test_a_word_in_another_language_counts_as_the_nearest_in_meaning():
    meanings = {"toplamı": "sum", "Haziran": "June", "Mart": "March"}
    axes = {}

    def embed(texts):
        return np.eye(999)[[axes.setdefault(meanings.get(t, t), len(axes)) for t in texts]]

    picture, words = bar_chart()
    said = mentions("Haziran ve Mart toplamı", labelled_values(words, picture), embed)
    assert [m.values[0].label if m.values else m.name for m in said] == ["June", "March", "sum"]


@pytest.mark.parametrize(
    ("formula", "probability", "answer"),
    [
        (" sum(A, B) < C", 0.9, "No"),
        (" sum(A, B) < C", None, "No"),
        (" A < B", 0.9, "Maybe"),
        (" sum(A, B < C", 0.9, "Maybe"),
    ],
    ids=["sure", "no probabilities", "an operation left out", "cannot be worked"],
)
def test_the_model_writes_the_formula_that_no_example_has(model, formula, probability, answer):
    model.own, model.says = (" Maybe", 0.5), {"=>": (formula, probability)}
    assert model.ask("Is the sum of March and April less than July?").answer == answer
    (request,) = [request for request in model.requests if request.sampling.regex]
    assert request.answer_prefix.endswith("\nsum A B less C =>")
    assert "<picture>" not in prompt_of(request)
    for written, fits in {
        "sum(A, B) < C": True,
        "sum(A, B) > C": False,
        "sum(A, B) < B": False,
    }.items():
        whole = f"{request.answer_prefix} {written}\n"
        assert bool(re.fullmatch(request.sampling.regex, whole)) == fits


def test_the_model_reads_a_value_that_is_not_printed(model):
    model.show(unprinted=[310])
    model.says["value of June?"] = (" 300", 0.3)
    assert model.ask(GAP).answer == "180"


@pytest.mark.parametrize(
    ("question", "own", "unprinted"),
    [
        ("What colour is the tallest bar?", (" Blue", 0.1), ()),
        ("What is the weather in June?", (" Sunny", 0.9), ()),
        ("What is the total of all the months?", (" 1200", 0.95), ()),
        ("What is the sum of the values above 250?", (" 17", 0.1), ()),
        ("What is the sum of May and June?\nA) 3\nB) 4", (" A", 0.1), ()),
        ("Which month had the most rentals?", (" June", 0.1), [310]),
        ("What percent of June is March?", (" 17", 0.1), ()),
        ("What is 10% of June?", (" 17", 0.1), ()),
        ("How many months had at most 240?", (" 17", 0.1), ()),
        ("What is the total number of bars?", (" 5", 0.1), ()),
        ("What is the sum of March, April and December?", (" 17", 0.1), ()),
        ("What is the sum of December, March and April?", (" 17", 0.1), ()),
        ("How much higher is August than March?", (" 17", 0.1), ()),
    ],
)
def test_where_a_formula_is_unsure_the_model_answers_alone(model, question, own, unprinted):
    model.own = own
    model.show(unprinted=unprinted)
    run = model.ask(question)
    assert [step.title for step in run.chains[0].steps] == list(GUIDED_STEPS)
    assert (run.answer, run.agree) == (own[0].strip(), True)


def test_without_ocr_the_model_answers_alone(model, monkeypatch):
    def fail(*_):
        raise OcrError("OCR cannot run.")

    monkeypatch.setattr(Documents, "words", fail)
    assert model.ask(GAP).answer == "17"


@pytest.mark.parametrize("value", ["0", "unknown", "9" * 400 + "x; ", "3; 4"])
def test_an_unusable_value_gives_no_calculation(value):
    assert worked([Step("Value A", "Tea: 3"), Step("Value B", f"Milk: {value}")], "A / B") is None


@pytest.mark.parametrize("edit", ["The value of June is 400.", "400"])
def test_the_chain_follows_an_edit_and_the_summary_says_that_the_picture_does_not(model, edit):
    first = model.ask(GAP)
    run = model.edit(first, edit)
    assert contents(run)[-1] == "A - B: 400 − 120 = 280."
    contradiction = "The chain gives 400 for June, but the picture shows 310."
    assert run.summary.text.startswith(f"190\n\n{contradiction}")
    record = reason_record(run)
    assert record.data["chains"][0]["steps"][0]["problems"] == [contradiction]
    assert f"Picture: {contradiction}" in record.as_markdown()
    assert first.misreadings == model.edit(run, "June: 310").misreadings == []


@pytest.mark.parametrize("unprinted", [[310], []], ids=["the model misread", "OCR misread"])
def test_a_persons_correction_stands_unless_both_readers_refute_it(model, unprinted):
    model.show(unprinted=unprinted)
    model.says["value of June?"] = (" 250", 0.9)
    run = model.edit(model.ask(GAP), "June is 370.")
    assert (run.answer, run.misreadings) == ("250", [])
    assert model.finish(revisions.continued(run, FIRST, OPTIONS)).answer == "250"


@pytest.mark.parametrize(
    ("one", "other", "total"),
    [
        ("June is 370 in 2021.", "1", "371"),
        ("June is 370 (up from 240).", "1", "371"),
        ("June is 370, not 250.", "1", None),
        ("2020", "1", "2021"),
        ("1.5 million", "2", "3.5"),
        ("1.5 million", "500,000", "2000000"),
        ("1 billion", "500 million", "1500000000"),
    ],
)
def test_a_reading_is_its_one_value_at_the_scale_of_the_others(one, other, total):
    chain = worked([Step("Value A", one), Step("Value B", other)], "sum(A, B)")
    assert (chain and chain.answer) == total


@pytest.mark.parametrize(
    ("step", "is_flagged"),
    [
        ("There are 5 bars, and June is the tallest.", False),
        ("June accounts for 27%.", False),
        ("The axis runs from 0 to 350, and June is near its top.", False),
        ("June is about 300.", False),
        ("June is about 400.", True),
        ("June: 450", True),
    ],
)
def test_only_a_reading_of_a_label_is_held_against_the_picture(model, step, is_flagged):
    assert bool(model.ask(GAP, given=f"{step}\nAnswer: 190").misreadings) == is_flagged


def test_a_flagged_sum_in_a_reading_counts_at_its_right_value(model):
    run = model.edit(model.ask(GAP), "The value of June is 300 + 10 = 320.")
    assert (run.answer, contents(run)[-1]) == ("190", "A - B: 310 − 120 = 190.")


@pytest.mark.parametrize(
    ("sum_", "answer"), [("310 + 120 = 430", "430"), ("310 - 120 = 200", "190")]
)
def test_an_edited_calculation_is_used_only_if_it_is_right(model, sum_, answer):
    model.says["Answer:"] = (f" {sum_[-3:]}", 0.3)
    assert model.edit(model.ask(GAP), sum_, revisions.Place(0, 2)).answer == answer


@pytest.mark.parametrize(
    "chain",
    [
        "June had 450 rentals and March had 120.\nSo the gap is 450 - 120 = 330.\nAnswer: 330",
        "1. Read: March is 120, and June is 275.\n2. Subtract: That leaves 155.",
        "The difference is 250.\nFinal answer: 250",
        "March (120) + June (310) = 450\nAnswer: 450",
        "June is 300 + 10 = 320.\n\n320 - 120 = 200\nAnswer: 200",
    ],
)
def test_a_wrong_chain_is_not_followed(model, chain):
    model.says["Answer:"] = (" 155", 0.9)
    assert model.ask(GAP, given=chain).answer == "190"


def test_a_right_chain_is_used_where_the_model_alone_is_wrong(model):
    chain = "June is 310 and March is 120.\nTwice that gap: 2 × (310 - 120) = 380\nAnswer: 380"
    run = model.ask("What is twice the gap between June and March?", given=chain)
    assert (run.answer, run.agree, run.misreadings) == ("380", False, [])


@pytest.mark.parametrize(
    ("own", "given", "answer"),
    [
        ((" Bikes", 0.9), "Cars", "Bikes"),
        ((" Bikes", 0.3), "Cars", "Cars"),
        ((" Bikes", None), "Cars", "Cars"),
        ((" 310", 0.3), "999", "310"),
        ((" 310", 0.3), "275", "275"),
    ],
)
def test_an_answer_with_no_label_yields_to_a_sure_look_or_if_it_is_nowhere(
    model, own, given, answer
):
    model.own = own
    run = model.ask(IN_WORDS, given=f"Look: I see {given}.\nAnswer: {given}")
    assert run.answer == answer
    assert ("does not bear out" in run.summary.text) == (answer != given)


def test_the_models_own_prose_yields_to_a_fresh_look_but_a_persons_edit_does_not(model):
    model.own, model.says = (" Bikes", 0.9), {"Answer:": (" Cars", 0.9)}
    first = model.ask(IN_WORDS)
    assert (first.chains[0].answer, first.answer) == ("Cars", "Bikes")
    run = model.edit(first, "It is about cars.", revisions.Place(0, 1))
    assert run.answer == "Cars" and not any("Therefore" in step for step in contents(run))


def test_a_wrong_sum_is_not_copied_into_the_summary(model):
    run = model.ask("How many in all?", given="Add: 12 + 30 = 52")
    assert (
        run.summary.text == "42\n\nThe chain has a slip in its arithmetic: 12 + 30 is 42, not 52."
    )


def test_a_large_model_is_told_of_a_contradicted_value_and_of_nothing_built_on_it(model):
    model.billions = 7
    model.ask(GAP, given="Read: June is 450.\nSubtract: 450 - 120 = 330\nAnswer: 330")
    assert "450 for June, but the picture shows 310" in model.last_prompt
    assert "330" not in model.last_prompt


def test_an_open_question_gets_sentences(model):
    model.says = {"In summary": (" Dr. Lee left. It rained in June. And more.", 0.1)}
    assert model.ask("Why is June high?").summary.text == "Dr. Lee left. It rained in June."
