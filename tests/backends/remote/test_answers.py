"""What becomes of a server's stream."""

import json
import pickle
from dataclasses import replace

import pytest

from tests.support.fake_server import CUT, HANG, USAGE, Whole, delta, says, scored
from tests.support.hosting import answer, eventually, question, text_of
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Done, Status, Text, Token, Usage

ITEM = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "number"}}}
SCHEMA = json.dumps(
    {
        "type": "array",
        "items": {"$ref": "#/$defs/item"},
        "$defs": {"item": ITEM | {"required": ["a"]}},
    }
)


def test_a_stream_opens_with_a_status_and_ends_with_the_servers_usage(server, backend):
    server.replies = [says("Zwölf ", "€", finish="length")]
    stream = backend.stream(question())
    first, *middle, done = events = list(stream)
    assert isinstance(first, Status) and text_of(middle) == "Zwölf €"
    assert (done.finish_reason, done.usage) == ("length", Usage(11, 2))
    assert done.timings.first_token_s > 0
    assert pickle.loads(pickle.dumps(events)) == events
    assert list(stream) == [] and backend.notes == ()


def test_missing_usage_and_log_probabilities_are_told(server, backend):
    server.replies = [[delta("One"), delta(" two", finish="stop")]]
    request = replace(question(), top_logprobs=3)
    *events, done = backend.stream(request)
    assert done.usage == Usage(backend.prepare(request).prompt_tokens, 2)
    assert not any(isinstance(event, Token) for event in events)
    usage, scores = backend.notes
    assert "estimates" in usage and "no log-probabilities" in scores


def test_each_token_comes_just_before_its_text(server, backend):
    rows = [scored("A", -0.1, [("B", -3.0)]), scored(" cat")]
    server.replies = [[delta("A cat", rows), delta(finish="stop")]]
    events = [e for e in backend.stream(question()) if isinstance(e, Token | Text)]
    assert [type(event) for event in events] == [Token, Text, Token, Text]
    assert [(t.data, t.logprob) for t in events[0].alternatives] == [(b"A", -0.1), (b"B", -3.0)]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_thoughts_get_their_markers_back_except_under_a_shape(server, backend, field):
    server.replies = [[delta(**{field: "Two "}), delta(**{field: "twos."}), *says("4")]]
    assert answer(backend) == "<think>Two twos.</think>\n4"
    assert answer(backend, question(regex=r"\d")) == "4"


def test_a_server_that_does_not_stream_is_understood(server, backend):
    choice = {"message": {"content": "All at once."}, "finish_reason": "stop"}
    server.replies = [Whole(200, USAGE | {"choices": [choice]})]
    assert answer(backend) == "All at once."


def test_a_stop_string_that_the_server_ignores_ends_the_answer_and_the_call(server, backend):
    server.replies = [[delta("One E"), delta("ND two"), delta(" three"), HANG]]
    *events, done = backend.stream(question(stop=("END",)))
    assert (text_of(events), done.finish_reason) == ("One ", "stop")
    eventually(lambda: not server.hanging)


def test_a_server_that_fails_on_stop_strings_is_asked_without_them(server, backend):
    server.replies = [[{"error": "AttributeError: get_vocab"}], says("One END two")]
    assert answer(backend, question(stop=("END",))) == "One "
    assert ["stop" in body for body in server.bodies] == [True, False]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([CUT], "broke the connection"),
        ([], "without a finish reason"),
        ([{"error": {"message": "CUDA out of memory"}}], "CUDA out of memory"),
        ([{"error": "engine died"}], "engine died"),
        (["{not json"], "not a chat completion"),
        ([{"choices": [7]}], "not a chat completion"),
        ([delta(finish="abort")], "abort"),
        ([delta(finish="content_filter")], "content_filter"),
    ],
)
def test_a_broken_stream_keeps_its_text_says_so_and_is_not_retried(server, backend, ending, cause):
    server.replies = [[delta("Half an E"), *ending]]
    events = []
    with pytest.raises(ModelError, match=f"{cause}.*The answer is incomplete"):
        events.extend(backend.stream(question(stop=("END",))))
    assert text_of(events) == "Half an E" and len(server.bodies) == 1
    assert not any(isinstance(event, Done) for event in events)


@pytest.mark.parametrize(("most", "reason"), [(2, "length"), (3, "stop")])
def test_a_stream_closed_in_order_with_no_finish_reason_is_kept(server, backend, most, reason):
    server.replies = [[delta("All"), delta(" said."), USAGE, "[DONE]"]]
    asked = question()
    *events, done = backend.stream(
        replace(asked, sampling=replace(asked.sampling, max_tokens=most))
    )
    assert (text_of(events), done.finish_reason) == ("All said.", reason)


def test_without_usage_either_the_length_is_judged_by_the_text(server, backend):
    server.replies = [[delta("one "), delta("two "), delta("three "), delta("four"), "[DONE]"]]
    assert list(backend.stream(question()))[-1].finish_reason == "length"


def test_a_server_that_gives_finish_reasons_has_not_finished_without_one(server, backend):
    server.replies.append([delta("Half"), "[DONE]"])
    answer(backend)
    with pytest.raises(ModelError, match="The answer is incomplete"):
        answer(backend)


def test_a_usage_of_minus_one_is_no_count(server, backend):
    usage = {"choices": [], "usage": {"prompt_tokens": -1, "completion_tokens": -1}}
    server.replies = [[delta("One", finish="stop"), usage]]
    assert list(backend.stream(question()))[-1].usage.completion_tokens == 1


def test_a_connection_lost_after_the_finish_reason_costs_nothing(server, backend):
    server.replies = [[delta("Whole.", finish="stop"), CUT]]
    assert answer(backend) == "Whole."


def test_a_server_that_ignores_the_length_is_cut_off(server, backend):
    server.replies = [[delta("on and on ")] * 500]
    with pytest.raises(ModelError, match="far more than the 4 tokens"):
        answer(backend)


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        ('[{"a": "x", "b": 1}]', "stop"),
        ('\n[ {"b": 1.50,\n\n"a": "caf\\u00e9"} ]\n', "stop"),
        ('[{"a": "cut sho', "length"),
    ],
)
def test_an_answer_that_fits_the_schema_passes(server, backend, text, finish):
    server.replies = [says(text, finish=finish)]
    assert answer(backend, question(json_schema=SCHEMA)) == text
    assert server.bodies[0]["response_format"]["json_schema"]["schema"] == json.loads(SCHEMA)


@pytest.mark.parametrize(
    ("shape", "text", "finish"),
    [
        ({"json_schema": SCHEMA}, "Sure! Here it is.", "stop"),
        ({"json_schema": SCHEMA}, "Sure! Here", "length"),
        ({"json_schema": SCHEMA}, '[{"b": 1}]', "stop"),
        ({"json_schema": SCHEMA}, '[{"a": 1}]', "stop"),
        ({"json_schema": SCHEMA}, '[{"a": "x"}', "stop"),
        ({"regex": "yes|no"}, "yes, it is", "stop"),
    ],
)
def test_a_shape_that_the_server_ignored_does_not_pass(server, backend, shape, text, finish):
    server.replies = [says(text, finish=finish)]
    with pytest.raises(InputError, match="did not enforce"):
        answer(backend, question(**shape))
