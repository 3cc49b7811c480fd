import pytest

from vlm_demo.tasks.reasoning.arithmetic import check_arithmetic
from vlm_demo.tasks.reasoning.calculation import reading_step
from vlm_demo.tasks.reasoning.question import calculation_in, is_open, without_format_request


@pytest.mark.parametrize(
    ("question", "values", "working", "answer"),
    [
        (
            "What is the difference between the lowest and highest value in this chart?",
            {"the lowest value": "-2", "the highest value": "7.5%"},
            "7.5 − (-2) = 9.5.",
            "9.5",
        ),
        (
            "How much higher is June than March?\nAnswer in one word.",
            {"the value of June": "1 250", "the value of March": "1,000"},
            "1250 − 1000 = 250.",
            "250",
        ),
        (
            "By how much did the price rise from 2019 to 2020?",
            {"the price in 2019": "$3", "the price in 2020": "$4.20"},
            "4.2 − 3 = 1.2.",
            "1.2",
        ),
        (
            "What's the sum of the two smallest bars?",
            {"the value of the smallest bar": "one", "the value of the second smallest bar": "2"},
            "1 + 2 = 3.",
            "3",
        ),
        (
            "How much do bread, milk and cheese cost together?",
            {"the value of bread": "2", "the value of milk": "1.1", "the value of cheese": "2.2"},
            "2 + 1.1 + 2.2 = 5.3.",
            "5.3",
        ),
        (
            "Find the average share of renters from 2018 to 2020",
            {f"the share of renters in {2018 + n}": value for n, value in enumerate("112")},
            "(1 + 1 + 2) ÷ 3 ≈ 1.333.",
            "1.333",
        ),
        (
            "What is the ratio of cars to vans in 2019?",
            {"the value of cars in 2019": "1.5 million", "the value of vans in 2019": "500,000"},
            "1500000 ÷ 500000 = 3.",
            "3",
        ),
        (
            "What is the total of tea and coffee?",
            {"the value of tea": "1.5 million", "the value of coffee": "2 million"},
            "1.5 + 2 = 3.5.",
            "3.5",
        ),
        (
            "Is the sum of May and June greater than 50?",
            {"the value of May": "20", "the value of June": "30"},
            "20 + 30 = 50. 50 is equal to 50, so the answer is no.",
            "No",
        ),
        (
            "What is the average of the two bars?",
            {"the value of the largest bar": "4", "the value of the smallest bar": "1"},
            "(4 + 1) ÷ 2 = 2.5.",
            "2.5",
        ),
        (
            "Is 2019 lower than 2020?",
            {"the value in 2019": "4", "the value in 2020": "5"},
            "4 is less than 5, so the answer is yes.",
            "Yes",
        ),
    ],
)
def test_a_calculation_names_its_values_and_is_worked_out(question, values, working, answer):
    calculation = calculation_in(question)
    assert list(calculation.readings.values()) == list(values)
    steps = [reading_step(title, n, values[n]) for title, n in calculation.readings.items()]
    chain = calculation.finish(steps)
    assert (chain.steps[-1].content, chain.answer) == (working, answer)
    assert check_arithmetic(working) == []


@pytest.mark.parametrize("divisor", ["0", "unknown", "9" * 400])
def test_an_unusable_value_gives_no_calculation(divisor):
    calculation = calculation_in("What is the ratio of tea to coffee?")
    readings = zip(calculation.readings.items(), ["3", divisor], strict=True)
    assert calculation.finish([reading_step(*named, value) for named, value in readings]) is None


@pytest.mark.parametrize(
    "question",
    [
        "What is the total?",
        "What is the average of all the bars?",
        "What was the average price in 2019?",
        "Which month has a difference of 5 between cars and vans?",
        "Is the median of the bars greater than 30?",
        "What is the average from 1900 to 2020?",
        "What is the difference between May, June and July?",
        "What is the sum of May and June?\nA) 3\nB) 4",
        "What is the sum of , and ?",
        "What is the sum of " + "this and " * 10_000,
        "x" + "\n " * 50_000 + "y",
        "",
    ],
    ids=lambda question: question[:40],
)
def test_a_question_that_does_not_name_its_values_is_no_calculation(question):
    assert calculation_in(question) is None


def test_a_request_for_a_short_answer_closes_an_open_question_and_is_kept_from_the_steps():
    assert is_open("Why is the road wet?") and not is_open("Which road is wet?")
    assert not is_open("Why is the road wet? Answer in one word.")
    assert without_format_request("Which?\nA) x\nAnswer with a letter.") == "Which?\nA) x"
