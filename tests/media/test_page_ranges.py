import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.core.errors import InputError
from vlm_demo.media.page_ranges import format_pages, parse_pages


@pytest.mark.parametrize(
    ("text", "pages"),
    [
        ("1,3-5", (1, 3, 4, 5)),
        (" 5 ; 1 , 3 – 4, ", (1, 3, 4, 5)),
        ("2 4", (2, 4)),
        ("7-", (7, 8, 9)),
        ("8-, 1", (1, 8, 9)),
        ("1-4,2-3,4,004", (1, 2, 3, 4)),
    ],
)
def test_pages_come_back_sorted_and_unique(text, pages):
    assert parse_pages(text, 9, "a.pdf") == pages


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0", "no page 0; it has pages 1 to 9"),
        ("10", "no page 10"),
        ("1-99999999999999", "no page 99999999999999"),
        pytest.param("9" * 10_000, "no page 9999", id="huge"),
        ("5-3", "write 3-5"),
        ("-3", "not a page or range"),
        ("1-2-3", "not a page or range"),
        ("1.5", "not a page or range"),
        ("²", "not a page or range"),
        (" , ", "No pages"),
    ],
)
def test_a_bad_list_gets_a_short_sentence(text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        parse_pages(text, 9, "a.pdf")
    assert "a.pdf" in str(raised.value)
    assert len(str(raised.value)) < 100


def test_runs_are_written_as_ranges():
    assert format_pages([5, 1, 3, 4, 3]) == "1, 3–5"


@given(st.sets(st.integers(1, 40), min_size=1))
def test_written_pages_read_back(pages):
    assert parse_pages(format_pages(pages), 40, "a.pdf") == tuple(sorted(pages))


@given(st.data(), st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1))
def test_ranges_in_any_order_and_spelling_give_their_union(data, pairs):
    text, pages = "", set()
    for first, last in map(sorted, pairs):
        dash = data.draw(st.sampled_from(["-", "–", " - ", "—", "\t−"]))
        text += f"{first}{dash}{last}" if last > first else f"{first:03}"
        text += data.draw(st.sampled_from([",", ", ", ";", " ", "\n", "，", " , ,"]))
        pages |= set(range(first, last + 1))
    assert parse_pages(text, 40, "a.pdf") == tuple(sorted(pages))


@pytest.mark.parametrize("piece", ["1-5000,", "1-,", "0", " ", "- ", ", "])
def test_a_very_long_list_takes_little_work(piece):
    started = time.process_time()
    with suppress(InputError):
        parse_pages(piece * (100_000 // len(piece)) + "1", 5000, "a.pdf")
    assert time.process_time() - started < 2


@given(st.text("0123456789,;-– \nx²") | st.text())
def test_any_text_gives_real_pages_or_one_line(text):
    try:
        pages = parse_pages(text, 40, "a.pdf")
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert pages and list(pages) == sorted(set(pages) & set(range(1, 41)))
