import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.tasks.reason.chain import Step, format_chain, parse_chain

MARKERS = [
    *("<think>", "</think>", "<thoughts>", "</thoughts>", "<answer>", "</answer>", "<image>"),
    *("1. ", "2. ", "2) ", "Step 1: ", "**Step 2: ", "### ", "- ", "**", "Answer: ", "\\boxed{"),
    *('{"title": "', '", "content": "', '"next_action": ', '{"steps": [', '"}', "```json\n"),
    *("the answer is ", "Final answer:\n", "\n", "\n\n", "\n  ", "```", ": ", ". ", " "),
    *"{}[]\"',:\\<>",
]
# No marker holds these characters, so every one of them has to come out again.
PAYLOAD = "ßжλ字é"
payload_words = st.text(PAYLOAD, min_size=1, max_size=4)
soups = st.lists(st.sampled_from(MARKERS) | payload_words | st.text(max_size=2), max_size=25)

words = st.sampled_from(["June", "bar", "is", "120", "3.5", "+", "tallest.", "45%", "(left)"])
sentences = st.lists(words, min_size=1, max_size=6).map(" ".join)
titles = st.sampled_from(["Read the axis", "Values needed", "Total", "Conclusion", "Größe"])
steps = st.builds(Step, titles, st.lists(sentences, min_size=1, max_size=3).map("\n".join))


def shown(text):
    chain = parse_chain(text)
    return " ".join([*(f"{step.title} {step.content}" for step in chain.steps), chain.answer])


def payload(text):
    return Counter(char for char in text if char in PAYLOAD)


@given(soups.map("".join))
def test_no_text_is_lost_wherever_the_input_is_cut(text):
    for end in range(len(text) + 1):
        assert not payload(text[:end]) - payload(shown(text[:end])), text[:end]


@given(st.text())
def test_arbitrary_text_keeps_its_words(text):
    for word in re.findall(r"[^\W\d_a-zA-Z]+", text):
        assert word in shown(text)


@given(st.lists(steps, max_size=5))
def test_written_steps_are_read_back(chain):
    assert parse_chain(format_chain(chain)).steps == tuple(chain)


@given(st.lists(steps, min_size=1, max_size=4), st.sampled_from([None, 2]), st.booleans())
def test_json_steps_are_read_back(chain, indent, ensure_ascii):
    objects = [{"title": step.title, "content": step.content} for step in chain]
    text = json.dumps(objects, indent=indent, ensure_ascii=ensure_ascii)
    assert parse_chain(text).steps == tuple(chain)


@pytest.mark.parametrize("piece", [*MARKERS, '{"a":', '["', "a. ", "U.S. ", "1. a 2. b ", "*"])
def test_a_long_run_of_one_marker_is_read_to_its_end(piece):
    assert "字" in shown(piece * (20_000 // len(piece)) + "字")
