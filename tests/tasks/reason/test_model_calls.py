import pytest

from vlm_demo.core.events import Done, Text, Timings, Usage
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.tasks.reason.model_calls import ModelCalls
from vlm_demo.tasks.streams import Action


class ChunkedChat:
    def __init__(self, text, size):
        self.chunks = [text[start : start + size] for start in range(0, len(text), size)]

    def answer(self, *_):
        yield from map(Text, self.chunks)
        yield Done("stop", Usage(1, 1), Timings(0, 0))


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("rest", ["", " The sign says so.", " It is there" + " too" * 20, "\nMore"])
@pytest.mark.parametrize(
    "sentence",
    [
        "Dr. Jane Smith.",
        "St. Louis.",
        "U.S. Steel.",
        "Jan. 5, 2020.",
        "No. 42.",
        "P. Carter.",
        "J. A. Smith.",
        "approx. 3.5.",
        "B. 42.",
        "The U.S.",
        "Main St.",
        "No.",
        "B.",
    ],
)
def test_a_passage_is_one_whole_sentence_however_it_streams(sentence, rest, size):
    chat = ChunkedChat(f" {sentence}{rest}", size)
    calls = ModelCalls(chat, "model", Message("user", "?"), ChatOptions(), {}, Action())
    shown = "".join(event.text for event in calls.passage("{question}", "", 99, 1))
    assert shown == f" {sentence}"
