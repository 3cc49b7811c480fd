import queue
import time

import pytest
import torch
from transformers import TextIteratorStreamer

from tests.support.generation import drain, family_of, request
from vlm_demo.backends.local.jobs import EventStreamer
from vlm_demo.core.events import Done, Status, Text, Timings, Token, Usage

DONE = Done("stop", Usage(0, 0), Timings())
each_vocabulary = pytest.mark.parametrize(
    "architecture", ["qwen3_vl", "llava"], ids=["byte-level", "byte-fallback"]
)


def tokenize(architecture, text):
    return family_of(architecture).processor.tokenizer.encode(text, add_special_tokens=False)


def started(architecture):
    streamer = EventStreamer(family_of(architecture), timeout=0)
    streamer.put(torch.tensor([[5, 6, 7]]))  # the prompt
    return streamer


def stream(architecture, ids):
    streamer = started(architecture)
    for token_id in ids:
        streamer.score_next(torch.zeros(1000), alternatives=0)
        streamer.put(torch.tensor([token_id]))
    streamer.end()
    return drain(streamer)


@each_vocabulary
@pytest.mark.parametrize(
    "text", ["闫聪帮助🙂", "Total:  1,200 € .\n\tnaïve ", "  indented", "\ufffd"]
)
def test_streamed_text_equals_the_whole_decoded(architecture, text):
    ids = tokenize(architecture, text)
    answer = stream(architecture, ids)
    assert answer.text == family_of(architecture).processor.decode(ids)
    assert answer.ids == ids


@each_vocabulary
def test_each_character_is_sent_as_soon_as_it_is_whole(architecture):
    answer = stream(architecture, tokenize(architecture, "a1,闫🙂"))
    assert [piece.text for piece in answer.of(Text)] == list("a1,闫🙂")


@each_vocabulary
def test_a_cut_off_character_is_left_out(architecture):
    cut = tokenize(architecture, "好🙂")[:-1]
    assert stream(architecture, cut).text == "好"


@each_vocabulary
def test_bytes_that_are_no_character_are_marked_as_the_tokenizer_marks_them(architecture):
    broken = tokenize(architecture, "好🙂")[:-1] + tokenize(architecture, "a!")[-1:]
    assert stream(architecture, broken).text == "好\ufffd!"


def test_control_tokens_are_dropped_but_markers_stay():
    kept = "<think>a</think><|object_ref_start|>b<|object_ref_end|><|box_start|>c<|box_end|>"
    ids = tokenize("qwen3_vl", f"<|im_start|>{kept}<|image_pad|><|im_end|>")
    answer = stream("qwen3_vl", ids)
    assert (answer.text, answer.ids) == (kept, ids)


@each_vocabulary
def test_an_id_beyond_the_vocabulary_has_no_text(architecture):
    assert stream(architecture, [999]).events == [Token(999, b"", 0.0)]


def test_a_token_handed_over_late_keeps_its_own_scores():
    streamer = started("llava")
    streamer.score_next(torch.tensor([-1.0, -2.0]), alternatives=5)
    streamer.score_next(torch.tensor([-4.0, -3.0]), alternatives=1)
    streamer.put(torch.tensor([1]))
    streamer.put(torch.tensor([1]))
    tokens = drain(streamer).of(Token)
    assert [token.logprob for token in tokens] == [-2.0, -3.0]
    assert [[other.id for other in token.alternatives] for token in tokens] == [[0, 1], [1]]


def test_events_and_exceptions_arrive_in_order_and_silence_times_out():
    streamer, error = EventStreamer(family_of("llava"), timeout=0.01), ValueError("no")
    streamer.send(Status("Waiting"))
    streamer.send(error)
    assert isinstance(streamer, TextIteratorStreamer)
    assert [next(streamer), next(streamer)] == [Status("Waiting"), error]
    with pytest.raises(queue.Empty):
        next(streamer)


def test_the_rate_counts_from_the_first_token(monkeypatch):
    streamer = started("llava")
    assert streamer.timings(started_at=10.0) == Timings(0, 0)
    for now, expected in [(14.0, Timings(4, 0)), (14.5, Timings(4, 2)), (14.5, Timings(4, 4))]:
        monkeypatch.setattr(time, "perf_counter", lambda now=now: now)
        streamer.send_token(Token(300, b"a", 0.0))
        assert streamer.timings(started_at=10.0) == expected


def stopping_at(stop, *pieces, last=None):
    streamer = EventStreamer(family_of("qwen3_vl"), 0, request(stop=(stop,)))
    for piece in pieces:
        streamer.send_token(Token(40, piece, 0.0))
    if last:
        streamer.send(last)
    answer = drain(streamer)
    return answer.text, [token.data for token in answer.of(Token)], len(streamer.token_ids)


def test_a_stop_string_is_found_across_tokens_and_inside_characters():
    pieces = [b"a", b"b\xe5\xa5", b"\xbd\xf0\x9f", b"\x99", b"\x82c", b"late"]  # ab好🙂c
    assert stopping_at("好🙂", *pieces, last=DONE) == ("ab", pieces[:2], 5)
    assert stopping_at("🙂", *pieces, last=DONE) == ("ab好", pieces[:3], 5)
    assert stopping_at("a", *pieces, last=DONE) == ("", [], 1)


@pytest.mark.parametrize("last", [DONE, ValueError("no")])
def test_half_a_stop_string_waits_with_its_tokens_until_the_end(last):
    pieces = [b"a", b"E", b"N"]
    assert stopping_at("END", *pieces) == ("a", [b"a"], 3)
    assert stopping_at("END", *pieces, last=last) == ("aEN", pieces, 3)
    assert stopping_at("END", *pieces, b"d") == ("aENd", [*pieces, b"d"], 4)
