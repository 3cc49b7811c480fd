from collections import Counter

import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.extract.dates import find_dates
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import habits_of
from vlm_demo.tasks.extract.values import is_right, normalise

DATE, MONEY, ANY = Field("d", "date"), Field("m", "money"), Field("a")
ITEMS = Field("items", "table", columns=(Field("what", "text"), MONEY))


@pytest.mark.parametrize(
    "text",
    [
        *("2021-08-23", "23/08/21", "8/23/2021", "23.8.2021", "23-AUG-2021", "23Aug21 10:15"),
        *("Aug. 23rd, 2021", "23rd of August 2021", "23. August 2021", "23 août 2021"),
        *("23 AOUT 2021", "23 de agosto de 2021", "23 d’agost de 2021", "23 августа 2021 г."),
        *("23 sierpnia 2021", "2021. augusztus 23.", "2021年8月23日", "2021년 8월 23일"),
        *(
            "令和3年8月23日",
            "民國110年8月23日",
            "23 สิงหาคม 2564",
            "23 tháng 8 năm 2021",
            "23–08–2021",
        ),
        *("23 AĞUSTOS 2021", "23rd day of August, 2021"),
        *("23/08/202110:15", "2021-08-23T10:15:00"),
    ],
)
def test_dates(text):
    assert normalise(DATE, text) == "2021-08-23"


@pytest.mark.parametrize("text", ["31/02/2021", "03-8024-1234", "10.0.12.21", "August 2021"])
def test_what_is_no_date(text):
    assert find_dates(text) == []


@pytest.mark.parametrize(
    "text", ["1.234,50 €", "1 234,50", "$1,234.50", "CHF 1'234.50", "RM1234.50", "¥1,234.50"]
)
def test_amounts(text):
    assert normalise(MONEY, text) == 1234.5


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        (DATE, "23 ARALIK 2021", "2021-12-23"),
        (DATE, "23. Mrz. 2021", "2021-03-23"),
        (DATE, "平成30年3月23日", "2018-03-23"),
        (DATE, "15/06/65", "1965-06-15"),
        (MONEY, "- 12,50 €", -12.5),
        (MONEY, "Tea - 12.50", 12.5),
        (MONEY, "△1,250,000", -1250000),
        (MONEY, "￥１，２５０，０００", 1250000),
        (MONEY, "1,5 Mio. €", 1500000),
        (MONEY, "$2.5M", 2500000),
        (MONEY, "3万円", 30000),
        (Field("n", "number"), "2.5 m", 2.5),
        (Field("c", "choice", choices=("A+", "A-")), "a-", "A-"),
    ],
)
def test_signs_scales_and_centuries(field, text, value):
    assert normalise(field, text) == value


def test_a_period_has_two_dates():
    assert len(find_dates("01/03/2021-31/03/2021")) == 2


def test_a_code_keeps_its_zeros():
    assert normalise(ANY, "00123") == "00123"


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        (DATE, "03/04/2021", "2021-04-03 or 2021-03-04"),
        (MONEY, "1.125", "1125 or 1.1250"),
        (MONEY, "120.00 CR", "120.0000 or -120.0000"),
        (MONEY, "soon", "takes a number"),
        (Field("c", "choice", choices=("a", "b")), "c", "one of a, b"),
    ],
)
def test_a_correction_is_never_guessed(field, text, cause):
    with pytest.raises(InputError, match=cause):
        normalise(field, text)


@pytest.mark.parametrize(
    ("field", "value", "right", "wrong"),
    [
        (MONEY, 3.9, "RM 3.90", "39"),
        (MONEY, 1.125, 1.125, 1125),
        (MONEY, 0, "0,00", ""),
        (DATE, "2018-03-01", "01-03-18", "03-01-18"),
        (DATE, None, "", "01-03-18"),
        (ANY, 75.0, "75", "7.5"),
        (ANY, "75", "75.00", "7.50"),
        (ANY, "ACME CO. (M)", "Acme Co (M)", "Acme"),
        (Field("b", "boolean"), False, False, "Yes"),
        (ITEMS, [{"what": "Pen", "m": 2}], '[{"what": "pen", "m": "2.00"}]', [{"what": "Pen"}]),
    ],
)
def test_labels(field, value, right, wrong):
    habits = Counter(habits_of("24-11-17"))
    assert is_right(field, {"value": value}, right, habits)
    assert not is_right(field, {"value": value}, wrong, habits)
