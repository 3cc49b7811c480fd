import pytest

from vlm_demo.tasks.reason.arithmetic import check_arithmetic
from vlm_demo.tasks.reason.calculation import (
    calculation_in,
    is_open,
    reading_step,
    without_format_request,
)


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


def worked(question, values):
    calculation = calculation_in(question)
    steps = [
        reading_step(title, name, next(value for key, value in values.items() if key in name))
        for title, name in calculation.readings.items()
    ]
    return calculation.finish(steps)


@pytest.mark.parametrize(
    ("question", "answer", "remark"),
    [
        ("Subtract June from March", "-155", ""),
        ("What is March minus June?", "-155", ""),
        ("Subtract June from 100", "-175", ""),
        ("What is the difference between March and June?", "155", ""),
        ("How much did rentals increase from May to March?", "-120", "That is a fall of 120."),
        ("How much have rentals fallen from May to March?", "120", ""),
        ("What is the drop in rentals from March to May?", "-120", "That is a rise of 120."),
        ("What is the change from June to May?", "-35", "That is a fall of 35."),
        ("How much higher is March than June?", "-155", "That is 155 less."),
        ("How much lower is March than June?", "155", ""),
        ("What is the ratio of March to May?", "0.5", ""),
        ("How many times smaller is March than May?", "2", ""),
        ("What is the percentage increase from March to May?", "100%", ""),
        (
            "What is the percent change in rentals from May to March?",
            "-50%",
            "That is a fall of 50%.",
        ),
        ("By what percent did rentals decrease from May to March?", "50%", ""),
        ("What percent lower is March than May?", "50%", ""),
        ("How much higher is May than March, in percent?", "100%", ""),
    ],
)
def test_the_order_and_sign_are_those_that_the_question_asks_for(question, answer, remark):
    chain = worked(question, {"March": "120", "May": "240", "June": "275"})
    assert chain.answer == answer
    assert chain.steps[-1].content.endswith(f"= {answer}. {remark}".strip())
    assert check_arithmetic(chain.steps[-1].content) == []


@pytest.mark.parametrize(
    ("tea", "coffee", "total"),
    [
        ("CHF 1'234.56", "1", "1235.56"),
        ("12,5", "1", "13.5"),
        ("250⁹", "1", "251"),
        ("1.250", "12,5", "1262.5"),
        ("1,250", "12.5", "1262.5"),
        ("1,20,000", "(7)", "119993"),
    ],
)
def test_values_are_read_as_they_are_printed(tea, coffee, total):
    assert worked("Add tea and coffee", {"tea": tea, "coffee": coffee}).answer == total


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
