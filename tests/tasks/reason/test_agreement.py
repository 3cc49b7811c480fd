import pytest
from hypothesis import given
from hypothesis import strategies as st
from num2words import num2words

from vlm_demo.tasks.reason.agreement import same_answer, short_answer, tally

BUSIEST = "Which month had the most rentals?"
CHOICE = "Which is higher, June or July?"
COUNT = "How many rentals were there in 2019?"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" June.", "June"),
        ("**Answer:** 3.5. The bar ends there.", "3.5"),
        ("Final answer:\n\n**June**\nIt is tallest.", "June"),
        ("The bars differ.\nAnswer: June", "June"),
        ("I added them. So the answer is $1,200.", "$1,200"),
        ("June. The answer is based on the tallest bar.", "June"),
        ("The U.S. leads. It has 40%.", "The U.S. leads"),
        ("U.S.", "U.S."),
        ("U.S. The bar is tallest.", "U.S."),
        ("Dr. John F. Smith. He signed it.", "Dr. John F. Smith"),
        ("No. 12 is less than 30.", "No"),
        ("<think>July?</think>\n*June*", "June"),
        ("<answer>-12</answer>", "-12"),
        (r"$\boxed{42}$", "42"),
        ("The busiest month is:\n- June", "June"),
        ("June had these rentals:\n310", "310"),
        ("1. June", "June"),
        ("42. The bars add up to it.", "42"),
        (" \n", ""),
        ("J. Smith", "J. Smith"),
        ("No. 42", "No. 42"),
        ("12\n\nExplanation: the notes end with\nFinal answer: 13", "12"),
        ("Sure! The total is 42.", "The total is 42"),
        ("- June\n- July", "June, July"),
        ("42\n\nThe notes say the answer is 52, so they are wrong.", "42"),
        ("It is June.\nExplanation: July is 3, so the answer is clear.", "It is June"),
        ("The image shows a cat.\nIt has whiskers, so it is no dog.", "The image shows a cat"),
    ],
)
def test_the_short_answer_is_the_answer_alone(text, answer):
    assert short_answer(text) == answer


@pytest.mark.parametrize(
    ("a", "b", "question"),
    [
        ("June.", "june", ""),
        ("The U.S.", "US", ""),
        ("A", "a.", ""),
        ("twenty-one", "21", ""),
        ("1,200", "$1,200.00", ""),
        ("1.2 million", "1200000", ""),
        ("45%", "45", ""),
        ("CHF 1'234.56", "1.234,56", ""),
        ("12,5", "The share is 12.5%.", ""),
        ("1 250", "1,250", ""),
        ("The result was (7).", "-7", ""),
        ("Rentals decreased by 15.", "-15", ""),
        ("Rentals decreased by 15.", "15", "How much did rentals decrease?"),
        ("Rentals increased by 15.", "+15", ""),
        ("USD 5", "$5", ""),
        ("45 percent", "45%", ""),
        ("minus 12", "−12", ""),
        ("42", "42 rentals", ""),
        ("Yes", "Yes, it is higher.", ""),
        ("June", "The month with the most rentals is June.", ""),
        ("June", "June had the most rentals, with 310.", BUSIEST),
        ("It was June", "The month with the most rentals is June.", BUSIEST),
        ("June", "June is higher.", CHOICE),
        ("45", "In 2019 there were 45 rentals.", COUNT),
        ("2019", "It is 2019", "Was 2019 or 2020 higher?"),
    ],
)
def test_the_same_answer_in_other_words_agrees(a, b, question):
    assert same_answer(a, b, question)
    assert same_answer(b, a, question)


@pytest.mark.parametrize(
    ("a", "b", "question"),
    [
        ("", "", ""),
        ("...", "...", ""),
        ("2008", "2010", ""),
        ("12", "120", ""),
        ("12", "-12", ""),
        ("12", "(12)", ""),
        ("1,250", "1.250", ""),
        ("1'234.56", "1", ""),
        ("INV-0012", "INV-12", ""),
        ("decreased by 15", "+15", ""),
        ("Rentals saw a 15% drop.", "+15%", ""),
        ("Rentals rose by 15.", "-15", ""),
        ("Rentals decreased by 15.", "15", "How much did rentals increase?"),
        ("12 dollars", "EUR 12", ""),
        ("12", "1.2", ""),
        ("12", "12 million", ""),
        ("12", "more than 12", ""),
        ("12", "12 or 13", ""),
        ("12", "12 months ago it was 15", "How many?"),
        ("12", "It is at least 12", ""),
        ("12 kg", "12 lb", ""),
        ("$12", "€12", ""),
        ("10:30", "10", ""),
        ("5", "June 5", ""),
        ("1", "the blue one", ""),
        ("A+", "A-", ""),
        ("Vitamin A", "Vitamin", ""),
        ("York", "New York", ""),
        ("Yes", "No", ""),
        ("not June", "June", ""),
        ("It isn't June", "June", BUSIEST),
        ("June", "June and July", ""),
        ("June", "June is lower than July", CHOICE),
        ("June", "June is lower", CHOICE),
        ("June", "June had the fewest rentals", BUSIEST),
        ("June has 42", "July has 42", CHOICE),
        ("June is higher than July", "July is higher than June", CHOICE),
        ("The total is 42", "The total is 43", ""),
        ("2019", "In 2019 there were 45 rentals.", COUNT),
        ("It rose by 5", "It fell by 5", ""),
    ],
)
def test_different_answers_do_not_agree(a, b, question):
    assert not same_answer(a, b, question)
    assert not same_answer(b, a, question)


GAP = "How much higher is June than March?"
TOTAL = "What is the total?"


@pytest.mark.parametrize(
    ("wordy", "brief", "question"),
    [
        ("According to the chart, June had the most rentals.", "June", BUSIEST),
        ("Based on the chart, June had the most rentals.", "June", BUSIEST),
        ("June had the most rentals. It had 310, so it was busy.", "June", BUSIEST),
        ("June had 45 and March had 30, so the difference is 15.", "15", GAP),
        ("To find the difference, subtract. June is 45. So June is 15 higher.", "15", GAP),
        ("June is 45. March is 30. The difference is 15.", "15\nExplanation: 45 - 30.", GAP),
        ("The difference is 15. June is 45 and March is 30.", "15", GAP),
        ("The image shows a receipt.\n\nThe total is 42.", "42", TOTAL),
        ("The image shows a cat. It is asleep.", "Cat", "What animal is this?"),
        ("To find the difference... So June is 15 higher.", "15", GAP),
        ("B) 42", "B", ""),
        ("B. 42", "42", ""),
        ("$4.2M", "4.2 million", ""),
        ("- June\n- July", "June and July", ""),
        (
            "The soup costs $6.50 and the flat white costs $4.00, so together they cost $10.50.",
            "10.5",
            "How much are the soup and the flat white?",
        ),
    ],
)
def test_the_answer_is_found_in_a_wordy_reply(wordy, brief, question):
    for asked in (question, ""):
        assert same_answer(wordy, brief, asked)
        assert same_answer(brief, wordy, asked)


@pytest.mark.parametrize(
    ("frame", "a", "b", "question"),
    [
        ("The image shows a receipt. The total is {}.", "42", "52", TOTAL),
        ("The image shows a receipt.\n\nThe total is {}.", "42", "52", TOTAL),
        ("The image shows a shop. {}.", "It is called Acme", "The sign says Bob", "Which shop?"),
        ("Sure! The total is {}.", "42", "52", TOTAL),
        ("{}", "June is 45. March is 30. The difference is 15.", "45", GAP),
        ("{}", "June is 45.\nMarch is 30.\nJune leads by 15.", "45", GAP),
        ("J. {}", "Smith", "Brown", "Who signed?"),
        ("B. {}", "Smith", "Brown", "Who signed?"),
        ("- June\n- {}", "July", "March", "Which months?"),
        ("No, it is {}.", "A", "B", "Is it C?"),
        ("No, it is {}.", "A", "B", "Is it A or B?"),
        ("No. It is {}.", "A", "B", "Is it C?"),
        ("{}", "5m", "5 million", ""),
    ],
)
def test_replies_that_only_begin_alike_do_not_agree(frame, a, b, question):
    for asked in (question, ""):
        assert not same_answer(frame.format(a), frame.format(b), asked)
        assert not same_answer(frame.format(b), frame.format(a), asked)


def test_the_tally_puts_the_commonest_first_in_its_shortest_wording():
    answers = ["July", "", "It is June.", "May", "**June**", " "]
    assert tally(answers, BUSIEST) == [("June", 2), ("July", 1), ("May", 1)]


@pytest.mark.parametrize("text", ["2+", "up to 2", "two thirds", "mehr als 2", "Es sind nicht 2"])
def test_a_bound_a_fraction_or_a_denial_is_not_the_number(text):
    assert not same_answer(text, "2")


def test_a_vague_answer_does_not_unite_two_that_differ():
    assert tally(["12", "12 kg", "12 lb"]) == [("12", 2), ("12 lb", 1)]


@given(st.integers(-(10**7), 10**7), st.integers(1, 1000))
def test_a_number_agrees_with_its_spellings_and_no_other_number(number, offset):
    for spelling in (f"{number:,}", f"The total is {number}.00.", num2words(number)):
        assert same_answer(str(number), spelling)
        assert not same_answer(str(number + offset), spelling)


@given(st.text(), st.text(), st.text())
def test_agreement_is_symmetric_on_any_text(a, b, question):
    assert same_answer(a, b, question) == same_answer(b, a, question)
    assert not same_answer(a, "", question)
    assert sum(votes for _, votes in tally([a, b], question)) <= 2
