import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.tasks.transcribe.olmocr import could_become_response, parse_response

PIECES = ["---", "\n", "```", "```json\n", "{", "}", '"', ": ", "\\ud800", "is_table", "90", " "]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=5)).map("".join)
pages = st.fixed_dictionaries(
    {
        "primary_language": st.sampled_from([None, "en", "no", "on", "zh-Hans"]),
        "is_rotation_valid": st.booleans(),
        "rotation_correction": st.sampled_from([0, 90, 180, 270]),
        "is_table": st.booleans(),
        "is_diagram": st.booleans(),
        "natural_text": texts.map(lambda text: text.replace("\r", "").strip() or None),
    }
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([0, 1, 90, 0.0, 90.0, "90", "true", "\ud800"])
    | st.floats()
    | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


def front_matter(page):
    lines = [f"{key}: {value}\n" for key, value in page.items() if key != "natural_text"]
    return f"---\n{''.join(lines)}---\n{page['natural_text'] or ''}"


@st.composite
def spelled(draw, page):
    text = draw(st.sampled_from([front_matter, json.dumps]))(page)
    text = draw(st.sampled_from(["{}", "\n {}\n", "```\n{}\n```", "```json\n{}```"])).format(text)
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def check(reply):
    """Nothing is raised, and whatever is accepted is well typed and can be stored."""
    if (response := parse_response(reply)) is not None:
        assert type(response.rotation_correction) is int
        stored = json.dumps(response.model_dump(), ensure_ascii=False).encode()
        assert parse_response(stored.decode()) == response
        assert all(could_become_response(reply[:end]) for end in range(12))


@given(pages, st.data())
def test_a_page_reads_back_in_every_spelling(page, data):
    reply = data.draw(spelled(page))
    assert parse_response(reply).model_dump() == page
    check(reply)


@given(pages)
def test_json_that_is_cut_short_is_never_taken_for_a_page(page):
    reply = json.dumps(page)
    assert not any(parse_response(reply[:end]) for end in range(len(reply)))


@given(pages, st.data(), values)
def test_any_value_in_any_field_is_read_or_refused(page, data, value):
    field = data.draw(st.sampled_from(list(page)))
    check(data.draw(spelled({**page, field: value})))


@given(pages.flatmap(spelled), st.integers(0, 200), st.integers(0, 20), texts)
def test_any_damage_is_read_or_refused(reply, start, length, patch):
    check(reply[:start] + patch + reply[start + length :])
    check(patch)


@pytest.mark.parametrize("opening", ["", "---\n", "```\n", "```", '{"a":', "---\nis_table: "])
@pytest.mark.parametrize("piece", ["\n--- ", "\n", "`", "[", "9", " ", "a: b\n", "\n--- \tx"])
def test_a_model_in_a_loop_takes_little_work(opening, piece):
    started = time.process_time()
    for ending in ("x", "\n---\n"):
        assert parse_response(opening + piece * 50_000 + ending) is None
    assert time.process_time() - started < 2
