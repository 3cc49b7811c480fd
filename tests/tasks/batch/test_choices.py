import pytest

from vlm_demo.tasks.batch.metrics import as_choice

ROW = {"options": {"A": "None", "B": "Two boats", "C": "12", "D": "12.5"}}


@pytest.mark.parametrize(
    "answer",
    [
        *("B", "b.", "(B)", "**B**", "B. Two boats", "B) as there are 12 oars", "two boats."),
        *("Answer: B", "The answer is (B).", "The correct answer is B because it shows two"),
        *("A harbour with two boats in it.", "Option A is wrong, so the answer is B."),
    ],
)
def test_an_option_is_picked_by_its_letter_or_its_words(answer):
    assert as_choice(answer, ROW) == "B"


@pytest.mark.parametrize(
    "answer",
    ["E", "A boat.", "120", "A. None B. Two boats", "Not two boats.", "The answer is A boat.", ""],
)
def test_anything_else_picks_none(answer):
    assert as_choice(answer, ROW) == answer


def test_a_number_is_not_found_inside_another():
    assert [as_choice(text, ROW) for text in ("It is 12.", "It is 12.5.")] == ["C", "D"]


@pytest.mark.parametrize(
    ("answer", "pick"), [("There are two cats.", "A"), ("1250", "B"), ("2 or 3", "2 or 3")]
)
def test_an_options_value_picks_it_however_it_is_written(answer, pick):
    assert as_choice(answer, {"options": {"A": "2", "B": "1,250", "C": "3"}}) == pick
