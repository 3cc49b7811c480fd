from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.core.numbers import direction, find_numbers, parse_number


def decimals(text):
    return tuple(map(Decimal, text.split()))


@pytest.mark.parametrize(
    ("text", "values", "unit"),
    [
        ("1'234.56", "1234.56", ""),
        ("CHF 1’234.–", "1234", "CHF"),
        ("1.234,56 €", "1234.56", "€"),
        ("1\u202f234,5", "1234.5", ""),
        ("Rs. 12,34,567", "1234567", "₹"),
        ("12,5 %", "12.5", "%"),
        ("0,125", "0.125", ""),
        ("1234,567", "1234.567", ""),
        (".5", "0.5", ""),
        ("١٬٢٣٤٫٥", "1234.5", ""),
        ("1,250", "1250 1.25", ""),
        ("1.250", "1.25 1250", ""),
        ("€1.250", "1250 1.25", "€"),
        ("−7", "-7", ""),
        ("− 7", "-7", ""),
        ("+7", "7", ""),
        ("-$7", "-7", "$"),
        ("USD -7", "-7", "$"),
        ("18.75-", "-18.75", ""),
        ("(7)", "-7", ""),
        ("(-7)", "-7", ""),
        ("$ (1,200.50)", "-1200.5", "$"),
        ("($7)", "-7", "$"),
        ("(7)%", "-7", "%"),
    ],
)
def test_a_number_has_its_fair_readings_with_the_likeliest_first(text, values, unit):
    number = parse_number(text)
    assert (number.values, number.unit) == (decimals(values), unit)


@pytest.mark.parametrize("text", ["", "-", "24.12.2020", "1,2,3", "5-7", "(7", "7 kg", "1.", "A7"])
def test_other_text_is_not_one_number(text):
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("text", "value"), [("1,250", "1.25"), ("1.250", "1250"), ("1 250", "1250"), ("12.5", "12.5")]
)
def test_a_known_decimal_mark_settles_only_what_is_in_doubt(text, value):
    assert parse_number(text, ",").values == decimals(value)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1.250 and 12,5", "1250 1.25"),
        ("1.250 and 12,50 €", "1250"),
        ("1,250 and 3,400.50", "1250"),
        ("1.250 under heading 3.1", "1.25 1250"),
        ("€1.250 billion", "1.25 1250"),
        ("June (310) leads", "310 -310"),
        ("The result was (310).", "-310"),
        ("Result: (310)", "-310"),
        ("(310 bikes)", "310"),
        ("收入为-7元", "-7"),
    ],
)
def test_the_text_around_a_number_bears_on_it(text, values):
    assert find_numbers(text)[0].values == decimals(values)


@pytest.mark.parametrize(
    "text",
    [
        *["5-7", "5 - 7", "5–7%", "5%-7%", "$5-$7", "5€-7€", "5°-7°", "2020-01-05", "COVID-19"],
        *["INV-2024-007", "- 7 apples", "9 a.m.-5 p.m.", "(555) 123-4567", "(2019)", "1.50-2.50"],
    ],
)
def test_ranges_dates_and_codes_are_not_negative(text):
    assert min(number.value for number in find_numbers(text)) > 0


@pytest.mark.parametrize(
    ("text", "values", "parts"),
    [("-120 185", "-120185", "-120 185"), ("24.12.2020", "", "24 12 2020")],
)
def test_digits_that_may_be_several_numbers_have_parts(text, values, parts):
    (number,) = find_numbers(text)
    assert number.values == decimals(values)
    assert tuple(part.value for part in number.parts) == decimals(parts)


@pytest.mark.parametrize(
    ("text", "way"),
    [("fell by 7", -1), ("a 7% drop", -1), ("-7", -1), ("+7", 1), ("up 7", 1), ("fell to 7", 0)],
)
def test_a_sign_or_words_give_the_direction(text, way):
    assert direction(find_numbers(text)[0], text) == way


@given(
    st.decimals(0, 10**12, places=2),
    st.sampled_from([",.", ".,", "'.", "’.", " ,", "\u00a0,", "\u202f.", "\u2009,"]),
    st.sampled_from(["{}", "${}", "{} €", "CHF {}", "{}%"]),
    st.sampled_from(["{}", "-{}", "−{}", "({})"]),
)
def test_every_way_of_writing_an_amount_reads_back(size, marks, unit, sign):
    text = sign.format(unit.format(f"{size:,}".translate(str.maketrans(",.", marks))))
    assert parse_number(text).values == (size if sign == "{}" else -size,)
    assert [number.written for number in find_numbers(f"It was {text}, we hear.")] == [text]


@given(st.text() | st.text("0123456789.,' \u00a0-−+()$€%a٣", max_size=30))
def test_any_text_gives_numbers_that_stand_where_they_say(text):
    for number in find_numbers(text):
        assert number.values or number.parts
        for each in (number, *number.parts):
            assert text[slice(*each.span)] == each.written
        assert all(part.values for part in number.parts)
