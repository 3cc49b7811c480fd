"""What every backend promises. A new backend joins with a fixture named in `BACKENDS`."""

import json
import pickle
import re
import threading
from dataclasses import replace

import pytest
from PIL import Image

from tests.support.generation import family_of, run
from tests.support.hosting import answer, question, read_until, text_of
from tests.support.miniatures import miniature
from vlm_demo.backends.contract import Clip, Picture, PromptTurn, Request
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import BusyError, InputError
from vlm_demo.core.events import Done, Status, Token
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import DETAILS
from vlm_demo.core.settings import Settings

LIMITS = Limits(waiting_requests=4, new_tokens=8000)
ENDLESS = question(tokens=LIMITS.new_tokens)
BACKENDS = [
    "reference_on_cpu",
    "fast_on_cpu",
    pytest.param("reference_on_cuda", marks=pytest.mark.gpu),
    pytest.param("fast_on_cuda", marks=pytest.mark.gpu),
]


def _local(engine, device):
    settings = Settings(engine=engine, device=device, dtype="float32", limits=LIMITS)
    pool = ModelPool(Catalog.load(), settings)
    yield pool.backend(str(miniature("qwen2_vl")))
    pool.close()


@pytest.fixture(scope="module")
def reference_on_cpu():
    yield from _local("reference", "cpu")


@pytest.fixture(scope="module")
def fast_on_cpu():
    yield from _local("fast", "cpu")


@pytest.fixture(scope="module")
def reference_on_cuda():
    yield from _local("reference", "cuda")


@pytest.fixture(scope="module")
def fast_on_cuda():
    yield from _local("fast", "cuda")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Serves a model that never ends an answer early, under `LIMITS`."""
    return request.getfixturevalue(request.param)


def test_spec_is_consistent(backend):
    spec = backend.spec
    assert spec.name and spec.family
    assert spec.context_tokens > 0 and spec.max_frames > 0
    assert list(spec.details) == [detail for detail in DETAILS if detail in spec.details]
    assert spec.default_detail in DETAILS


def test_prepare_gives_a_shape_for_each_picture_and_frame(backend):
    wide, tall = Image.new("RGB", (200, 100)), Image.new("RGB", (100, 200))
    parts = (Picture(wide), Clip((tall, tall), (0.0, 1.0), 2.0), "Which is wider?")
    request = Request((PromptTurn("user", parts),), "low")
    prepared = backend.prepare(request)
    assert [shape.size[0] > shape.size[1] for shape in prepared.pictures] == [True, False, False]
    assert "Which is wider?" in prepared.prompt
    assert backend.prepare(request) == prepared


def test_stream_opens_with_a_status_and_ends_with_one_done(backend):
    request = question(colour="red", tokens=5)
    stream = backend.stream(request)
    first, *middle, last = stream
    assert isinstance(first, Status)
    assert not any(isinstance(event, Done) for event in middle)
    assert last.finish_reason == "length"
    assert last.usage.prompt_tokens == backend.prepare(request).prompt_tokens
    assert last.usage.completion_tokens == sum(isinstance(e, Token) for e in middle) == 5
    assert last.timings.first_token_s > 0
    assert list(stream) == []


def test_tokens_spell_the_text_and_carry_alternatives(backend):
    events = list(backend.stream(replace(question(), top_logprobs=3)))
    tokens = [event for event in events if isinstance(event, Token)]
    assert b"".join(token.data for token in tokens).decode().strip() == text_of(events).strip()
    assert all(token.logprob <= 0 and len(token.alternatives) == 3 for token in tokens)


def test_forced_tokens_are_emitted_through_stop_tokens_with_the_models_own_scores(backend):
    request = replace(question(tokens=2), top_logprobs=2)
    free = [event for event in backend.stream(request) if isinstance(event, Token)]
    stop = family_of("qwen2_vl").end_of_turn
    forced = (free[0].id, stop, 70, stop, 71)
    *events, done = backend.stream(replace(request, forced_tokens=forced))
    tokens = [event for event in events if isinstance(event, Token)]
    assert tuple(token.id for token in tokens) == forced
    assert (done.finish_reason, done.usage.completion_tokens) == ("length", 5)
    assert tokens[0].logprob == pytest.approx(free[0].logprob, abs=1e-4)
    assert tokens[1].alternatives[0].id == free[1].id
    assert tokens[1].logprob < free[1].logprob


@pytest.mark.parametrize("forced", [(-1,), (5, 10**6), (5,) * 8001])
def test_forced_tokens_that_are_unknown_or_too_many_are_refused(backend, forced):
    with pytest.raises(InputError, match="force"):
        backend.stream(replace(question(), forced_tokens=forced))


def test_a_background_request_writes_nothing_and_changes_no_answer(backend):
    request = question("What colour is this?", colour="green")
    *events, done = backend.stream(replace(request, background=True))
    assert all(isinstance(event, Status) for event in events)
    assert (done.finish_reason, done.usage.completion_tokens) == ("stop", 0)
    assert answer(backend, request) == run("qwen2_vl", request).text


def test_requests_and_events_pickle(backend):
    events = list(backend.stream(pickle.loads(pickle.dumps(question(colour="red")))))
    assert pickle.loads(pickle.dumps(events)) == events


def test_a_seed_repeats_an_answer(backend):
    one, again, other = (
        answer(backend, question(tokens=12, temperature=1.5, seed=seed)) for seed in (1, 1, 2)
    )
    assert one == again != other


def test_top_k_narrows_the_draw(backend):
    assert answer(backend, question(temperature=2, top_k=1)) == answer(backend)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 3}]
)
def test_a_penalty_changes_the_answer(backend, penalty):
    assert answer(backend, question(tokens=24, **penalty)) != answer(backend, question(tokens=24))


def test_the_answer_ends_before_a_stop_string(backend):
    whole = answer(backend, question(tokens=12))  # a character a token
    stop = whole[5:8]
    *events, done = backend.stream(question(tokens=12, stop=("never", stop)))
    assert text_of(events) == whole.partition(stop)[0]
    assert b"".join(e.data for e in events if isinstance(e, Token)).decode() == text_of(events)
    assert (done.finish_reason, done.usage.completion_tokens) == ("stop", whole.index(stop) + 3)


def test_the_start_of_a_stop_string_is_not_lost(backend):
    whole = answer(backend)
    *events, done = backend.stream(question(stop=(whole[-2:] + "never",)))
    assert (text_of(events), done.finish_reason) == (whole, "length")


@pytest.mark.slow
def test_a_schema_or_a_regex_shapes_the_answer(backend):
    pair = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    *events, done = backend.stream(question(tokens=200, json_schema=json.dumps(pair)))
    assert [type(item) for item in json.loads(text_of(events))] == [bool, bool]
    assert done.finish_reason == "stop"
    assert re.fullmatch("é[0-9]{3}", answer(backend, question(tokens=9, regex="é[0-9]{3}")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "cause"),
    [({"json_schema": '{"uniqueItems": true}'}, "uniqueItems"), ({"regex": "(a"}, "unclosed")],
)
def test_a_shape_that_cannot_be_enforced_is_refused_at_once(backend, shape, cause):
    for take in (backend.prepare, backend.stream):
        with pytest.raises(InputError, match=cause):
            take(question(**shape))


def test_simultaneous_users_get_their_own_answers(backend):
    requests = [question(colour=colour, tokens=8) for colour in ("red", "blue", None)]
    alone = [answer(backend, request) for request in requests]
    streams = [backend.stream(request) for request in requests]
    assert [text_of(stream) for stream in reversed(streams)] == alone[::-1]
    assert len(set(alone)) == 3


def test_cancel_from_another_thread_stops_that_answer_only(backend):
    expected = answer(backend)
    stopped, other = backend.stream(ENDLESS), backend.stream(question())
    read_until(stopped, Token)
    threading.Thread(target=stopped.cancel).start()
    done = read_until(stopped, Done)
    assert done.finish_reason == "cancelled"
    assert 0 < done.usage.completion_tokens < ENDLESS.sampling.max_tokens
    assert text_of(other) == expected


def test_cancel_before_reading_ends_the_stream_and_can_be_repeated(backend):
    stream = backend.stream(ENDLESS)
    stream.cancel()
    stream.cancel()
    assert list(stream)[-1].finish_reason == "cancelled"
    stream.cancel()
    assert list(stream) == []


def test_a_full_queue_refuses_until_somebody_leaves(backend):
    streams = []
    with pytest.raises(BusyError, match="limit of 4"):
        for _ in range(100):
            streams.append(backend.stream(ENDLESS))
    streams[-1].cancel()
    late = backend.stream(question())
    for stream in streams:
        stream.cancel()
    assert text_of(late)


@pytest.mark.parametrize(
    "sampling",
    [
        *({"tokens": 0}, {"tokens": 8001}, {"temperature": -1}, {"top_p": 2}, {"top_k": -1}),
        *({"presence_penalty": 3}, {"repetition_penalty": 0}, {"stop": ("",)}),
    ],
)
def test_bad_sampling_is_refused_at_once(backend, sampling):
    with pytest.raises(InputError):
        backend.stream(question(**sampling))


def test_an_overlong_prompt_can_be_counted_but_not_streamed(backend):
    request = question("many words " * backend.spec.context_tokens)
    assert backend.prepare(request).prompt_tokens > backend.spec.context_tokens
    with pytest.raises(InputError, match="no room"):
        backend.stream(request)
