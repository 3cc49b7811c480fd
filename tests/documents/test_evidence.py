"""Matching an answer's words and numbers to a page's."""

import pytest

from vlm_demo.documents.evidence import claimed_numbers, highlights, numbers_not_found
from vlm_demo.media.file import Word


def page(text):
    return [Word(w, (i / 50, 0.1, (i + 1) / 50, 0.11)) for i, w in enumerate(text.split(" "))]


@pytest.mark.parametrize(
    ("answer", "printed"),
    [
        ("1,234.56", "1.234,56"),
        ("1.234,56 €", "$1,234.56"),
        ("1234.56", "1 234,56"),
        ("1\u202f234\u202f567", "1'234'567"),
        ("1234567", "12,34,567"),
        ("12.5%", "12,50 %"),
        ("the A380", "Airbus A380"),
        ("-7", "(7)"),
        ("The result was (7).", "Net result −7"),
        ("a loss of $7 million", "Net result (7) 12"),
        ("-7%", "a 7% decline"),
        ("June leads (310)", "June 310"),
        ("7 days", "within seven (7) days"),
        ("25%", "Women 120 (25%) Men"),
        ("in 2019", "Smith (2019)"),
        ("7", "5-7"),
        ("5-7", "5 and 7"),
        ("19", "COVID-19"),
        ("2020-01-05", "05.01.2020"),
        ("1.25", "1,250"),
        ("0.5", ".5"),
        ("120 185", "185 and 120"),
        ("185", "120 185 240"),
        ("1234", "1 234 567"),
        ("24 December 2020", "24.12.2020"),
        ("2019 to 2021", "FY2019–2021"),
        ("收入为1234元", "收入１２３４元"),
    ],
)
def test_one_number_written_two_ways_is_found(answer, printed):
    assert claimed_numbers(answer)
    assert numbers_not_found(answer, [page("other"), page(printed)]) == []


@pytest.mark.parametrize(
    ("answer", "printed", "missing"),
    [
        ("It was 123, or 123.", "1234", ["123"]),
        ("234", "1,234", ["234"]),
        ("250, not 2509", "250⁹", ["2509"]),
        ("7", "Net result -7", ["7"]),
        ("The net result is 7.", "Net result (7) Total 12", ["7"]),
        ("7", "The result was (7) for the year", ["7"]),
        ("$1,200", "Tax $ (1,200)", ["1,200"]),
        ("It was −7.", "7", ["−7"]),
        ("It was **(7)**.", "7", ["(7)"]),
        ("-7", "5-7", ["-7"]),
        ("1.25", "1,250 and 3,400.50", ["1.25"]),
        ("12.5%", "125", ["12.5"]),
        ("123456", "1.234,56", ["123456"]),
        ("125", "0.125", ["125"]),
        ("1 234", "234", ["1 234"]),
        ("42.", "none", ["42"]),
        ("USD500", "none", ["500"]),
        ("RMB900 and R500", "RMB800 and R500", ["900"]),
        ("R500, R50, RM7, kr20", "none", ["500", "50", "7", "20"]),
        ("XOF250, N1,200, P3.50 or K5 million", "none", ["250", "1,200", "3.50", "5"]),
        ("On page 3, 45 were sold.", "none", ["45"]),
        ("收入为99元", "收入为98元", ["99"]),
    ],
)
def test_a_different_number_is_not_found(answer, printed, missing):
    assert numbers_not_found(answer, [page(printed)]) == missing


@pytest.mark.parametrize(
    "answer",
    [
        "1. Apples\n2) Pears\n  - **3.** Plums",
        "See page 12 of 160, pp. 3–5, (p. 7) and pages 1, 2, and 9.",
        "Step 2: CO2 rose in Q3, says report-2019.pdf.",
        "见第12页",
    ],
)
def test_numbering_references_and_names_are_not_claims(answer):
    assert claimed_numbers(answer) == []


def test_nothing_is_said_without_text():
    assert numbers_not_found("42", [[], []]) == []


def test_words_and_numbers_are_highlighted_but_filler_is_not():
    words = page("The CAFÉS on page 7 took 1 234,56 in the year, not 234.")
    marks = highlights("The cafe took $1,234.56 in total, see page 7.", words)
    assert [(m.text, m.is_number) for m in marks] == [
        ("1", True),
        ("234,56", True),
        ("CAFÉS", False),
        ("took", False),
    ]
    assert marks[2].box == words[1].box


def test_a_match_in_a_line_of_chinese_takes_its_share_of_the_box():
    (mark,) = highlights("北京", [Word("总部位于北京市区", (0.1, 0.5, 0.9, 0.52))])
    assert mark.text == "北京"
    assert mark.box == pytest.approx((0.5, 0.5, 0.7, 0.52))
