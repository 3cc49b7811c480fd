import re
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_demo.tasks.reason.arithmetic import check_arithmetic

thorough = settings(max_examples=300)

SPELLINGS = {
    "+": ["+", "plus"],
    "-": ["-", "−", "–", "minus"],
    "*": ["*", "×", "x", "·", r"\times", "times", "multiplied by"],
    "/": ["/", "÷", r"\div", "divided by"],
}
FRAMES = [
    "{}",
    "Total: {}.",
    "So we get {} rentals",
    "**{}**",
    r"\({}\)",
    "1. {}",
    "Sum = {}, then",
]
PIECES = [*"0123456789+-*/×÷=≈()%$.,: \nx^{}", " of ", " is ", "100", "kg", r"\frac{", "**", "٣"]


@st.composite
def numbers(draw):
    # Kept below the years, which are labels.
    value = Decimal(draw(st.integers(1, 1799))) * draw(
        st.sampled_from([1, 10_000, Decimal("0.01")])
    )
    return draw(st.sampled_from([f"{value}", f"{value:,}"])), Fraction(value)


@st.composite
def expressions(draw, depth=2):
    def operand():
        if depth > 1 and draw(st.booleans()):
            text, value = draw(expressions(depth - 1))
            if value:
                return f"({text})", value
        return draw(numbers())

    (left, a), (right, b) = operand(), operand()
    operator = draw(st.sampled_from(list(SPELLINGS)))
    value = {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[operator]
    return f"{left} {draw(st.sampled_from(SPELLINGS[operator]))} {right}", value


def written(value, places):
    return f"{Decimal(f'{round(value * 10**places)}e-{places}'):f}"


@thorough
@given(expressions(), st.integers(0, 4), st.sampled_from(["=", "equals", "≈"]), st.data())
def test_a_correct_statement_is_never_flagged(expression, places, equals, data):
    text, value = expression
    frame = data.draw(st.sampled_from(FRAMES))
    assert check_arithmetic(frame.format(f"{text} {equals} {written(value, places)}")) == []


@thorough
@given(expressions(), st.integers(1, 500), st.sampled_from([f for f in FRAMES if "rent" not in f]))
def test_a_wrong_statement_is_flagged_with_the_right_value(expression, error, frame):
    """With a unit, or off by a whole number, it may be right in another unit or in percent."""
    (text, value), error = expression, error + Fraction(37, 100)
    wrong = written(value + (error if value > 0 else -error), 2)
    (problem,) = check_arithmetic(frame.format(f"{text} = {wrong}"))
    right, quoted = re.fullmatch(r".* is (\S+), not (\S+)\.", problem).groups()
    assert abs(Fraction(right.replace(",", "")) - value) <= Fraction(1, 200)
    assert quoted == wrong


@thorough
@given(st.integers(1, 99), st.integers(1, 1500))
def test_percentages_are_recomputed(rate, base):
    share = Fraction(rate * base, 100)
    assert check_arithmetic(f"{rate}% of ${base:,} = ${written(share, 2)}") == []
    assert check_arithmetic(f"{written(share, 2)} / {base} = {rate}%") == []
    (problem,) = check_arithmetic(f"{rate}% of {base} = {written(share + 1, 2)}")
    assert f" is {written(share, 2)}, not " in problem


@thorough
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_gives_sentences_or_nothing(text):
    for problem in check_arithmetic(text) + check_arithmetic(f"1 + {text} = 2 + {text}"):
        assert re.fullmatch(r".+ is .+, not .+\.", problem)


@pytest.mark.parametrize("piece", [*PIECES, "9 × ", "1 = ", "(1 + ", "1,", "5% of "])
def test_a_mistake_is_found_after_a_long_run_of_anything(piece):
    text = piece * (10_000 // len(piece)) + "x = 1.\nSo 2 + 2 = 5"
    assert check_arithmetic(text)[-1] == "2 + 2 is 4, not 5."
