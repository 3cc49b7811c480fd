import pytest
from PIL import Image

from tests.support.charts import COLOURS, RENTALS, bar_chart, chart_values
from vlm_demo.documents.values import labelled_values
from vlm_demo.media.file import Word

TWO = {"2021": [120, 90], "2022": [185, 200], "2023": [240, 75]}


def listed(values):
    return [(value.label, value.series, value.text) for value in values]


def on_a_page(*rows):
    """Each cell is its left edge in pixels and its words."""
    words = []
    for row, cells in enumerate(rows):
        for left, text in cells:
            for word in text.split():
                box = left / 600, (20 + 24 * row) / 400, (left + 7 * len(word)) / 600
                words.append(Word(word, (*box, (36 + 24 * row) / 400)))
                left += 7 * len(word) + 4
    return listed(labelled_values(words, Image.new("RGB", (600, 400), "white")))


@pytest.mark.parametrize("sideways", [False, True])
def test_each_bar_has_its_label_and_the_axis_is_no_value(sideways):
    expected = [(label, "", str(value)) for label, (value,) in RENTALS.items()]
    assert listed(chart_values(sideways=sideways)) == expected


@pytest.mark.parametrize("sideways", [False, True])
def test_the_legend_names_each_series_by_its_colour(sideways):
    values = chart_values(TWO, ("Town bikes", "Tandems"), sideways=sideways)
    assert {(v.label, v.series, v.number, v.colour) for v in values} == {
        (year, name, number, colour)
        for year, numbers in TWO.items()
        for name, number, colour in zip(("Town bikes", "Tandems"), numbers, COLOURS, strict=True)
    }


def test_a_value_that_cannot_be_read_leaves_a_gap_and_shifts_no_other():
    assert [v.number for v in chart_values(unprinted=[240])] == [120, 185, None, 310, 275]
    values = chart_values(TWO, ("Bikes", "Tandems"), unprinted=[185])
    assert [(v.series, v.number) for v in values[2:4]] == [("Bikes", None), ("Tandems", 200)]


def test_a_stray_number_beside_a_bar_is_left_out():
    picture, words = bar_chart(sideways=True)
    stray = Word("99", (0.95, 52 / 400, 0.98, 68 / 400))
    assert labelled_values([*words, stray], picture)[0].number == 120


def test_a_table_takes_its_series_from_the_heads_of_its_columns():
    assert on_a_page(
        [(300, "2023"), (400, "2022")],
        [(20, "Net sales"), (300, "1.250,5"), (400, "1.100")],
        [(20, "Costs"), (300, "900"), (400, "-12,5")],
    ) == [
        ("Net sales", "2023", "1250.5"),
        ("Net sales", "2022", "1100"),
        ("Costs", "2023", "900"),
        ("Costs", "2022", "-12.5"),
    ]


def test_values_written_after_their_labels_are_found_as_round_a_pie():
    found = on_a_page([(50, "Green tea 12%")], [(400, "Coffee 63%")], [(130, "Cocoa25%")])
    assert found == [("Green tea", "", "12%"), ("Coffee", "", "63%"), ("Cocoa", "", "25%")]


def test_scales_that_differ_are_multiplied_out():
    found = on_a_page([(20, "Tea"), (300, "1.5 million")], [(20, "Cocoa"), (300, "500 000")])
    assert found == [("Tea", "", "1500000"), ("Cocoa", "", "500000")]


@pytest.mark.parametrize("rows", [[], [[(20, "Hello")]], [[(20, "42")]]])
def test_a_picture_with_no_labelled_value_gives_none(rows):
    assert on_a_page(*rows) == []
