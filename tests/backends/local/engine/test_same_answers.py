"""In float32 the engine gives the reference's tokens, whatever it has cached or runs alongside."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support.engine import DEVICES, Engine, assert_same
from tests.support.generation import assistant, clip, new_model, picture, request, run, user
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.contract import Clip

pytestmark = pytest.mark.slow


def ask(*turns, **options):
    return request(*turns, top_logprobs=3, max_tokens=5, **options)


FIRST, TWIN = (user(picture(seed=seed), "What is this?") for seed in (0, 1))
REQUESTS = {
    "first": ask(FIRST),
    "twin": ask(TWIN),  # another picture of the same size, so the very same token ids
    "first again": ask(FIRST, assistant("A cat."), user("Are you sure?")),
    "twin again": ask(TWIN, assistant("A cat."), user("Are you sure?")),
    "another picture": ask(FIRST, assistant("A cat."), user(picture((90, 160), 2), "And this?")),
    "sampled": ask(FIRST, temperature=1.2, top_p=0.9, seed=3),
    "continued": replace(ask(FIRST), answer_prefix="It is"),
    "text": ask(user("Hello?")),
    "tiles": ask(user(picture((700, 400)), "Long " * 60), detail="medium"),
    "pages": ask(user(picture((400, 500)), picture((500, 300), 1), "Which?"), detail="medium"),
    "video": ask(user(picture(), clip(4), "What moves?")),
    "slower video": ask(user(picture(), clip(4, gap_s=4), "What moves?")),
}


@cache
def expected(architecture, name):
    return run(architecture, REQUESTS[name])


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def check(engine, architecture, name):
    """Gives the number of prompt tokens that were reused."""
    answer = engine.answer(REQUESTS[name])
    assert_same(answer, expected(architecture, name))
    return answer.done.usage.cached_tokens


@pytest.mark.parametrize("architecture", ["qwen3_vl"])
def test_cold(architecture, device):
    engine = Engine(architecture, device=device, cache=0)
    assert [check(engine, architecture, name) for name in REQUESTS] == [0] * len(REQUESTS)
    assert engine.caches.nbytes == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES[::2])
def test_from_cache_with_conversations_interleaved(architecture, device):
    engine = Engine(architecture, device=device)
    reused = {name: check(engine, architecture, name) for name in REQUESTS}
    prompt = engine.family.prompt(REQUESTS["first"])
    [places] = engine.family.places(prompt)
    assert expected(architecture, "first").ids != expected(architecture, "twin").ids
    assert reused["twin"] == places[0]
    assert min(reused["first again"], reused["twin again"], reused["continued"]) > places[-1]
    assert reused["sampled"] == len(prompt.token_ids) - 1
    layers = engine.vision_layers
    for name in REQUESTS:
        tokens = expected(architecture, name).done.usage.prompt_tokens
        assert check(engine, architecture, name) == tokens - 1
    assert engine.vision_layers == layers


@pytest.mark.parametrize("architecture", ["qwen2_vl", "smolvlm"])
def test_after_eviction(architecture, device):
    budget = 400_000  # one conversation
    engine = Engine(architecture, device=device, cache=budget)
    for name in ("first", "twin", "video", "text"):
        check(engine, architecture, name)
        assert 0 < engine.caches.nbytes <= budget
    [places] = engine.family.places(engine.family.prompt(REQUESTS["twin"]))
    assert check(engine, architecture, "twin again") <= places[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES[1::2])
def test_together_and_joining_midway(architecture, device):
    engine = Engine(architecture, device=device)
    jobs = {}
    for name, asked in REQUESTS.items():
        jobs[name] = engine.add(asked)
        engine.step()
    for name, job in jobs.items():
        assert_same(engine.finish(job), expected(architecture, name))
    assert any(1 in rows and max(rows) > 1 for rows in engine.passes)
    assert any(rows.count(1) > 1 for rows in engine.passes)


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "smolvlm"])
def test_a_short_and_a_long_question_get_the_same_answers_batched_as_alone(architecture):
    short, long = ask(user(picture(), "Why?")), ask(user(picture(), "And then what? " * 12))
    engine = Engine(architecture)
    for answer, asked in zip(engine.answers(short, long), (short, long), strict=True):
        assert_same(answer, run(architecture, asked))
    assert [1, 1] in engine.passes


def test_a_clip_and_a_picture_of_the_same_pixels_are_told_apart():
    still, engine = picture(), Engine("qwen2_vl")
    for part in (still, Clip((still.image,), (0.0,), 1.0), still):
        assert_same(engine.answer(ask(user(part, "?"))), run("qwen2_vl", ask(user(part, "?"))))


def test_an_answer_that_outgrows_its_cache():
    long = request(user("Go on."), max_tokens=270)
    assert_same(Engine("llava").answer(long), run("llava", long))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 5}])
def test_the_checkpoints_repetition_penalty(sampling):
    plain, taken = new_model("qwen3_vl"), new_model("qwen3_vl")
    plain.generation_config.repetition_penalty = taken.generation_config.repetition_penalty = 1.5
    asked = request(FIRST, max_tokens=12, **sampling)
    answer = Engine("qwen3_vl", taken).answer(asked)
    assert_same(answer, run("qwen3_vl", asked, plain))
    assert answer.ids != run("qwen3_vl", asked).ids


def test_the_checkpoints_stop_token():
    plain, taken = new_model("smolvlm"), new_model("smolvlm")
    stop = expected("smolvlm", "first").ids[2]
    plain.generation_config.eos_token_id = taken.generation_config.eos_token_id = [stop]
    answer = Engine("smolvlm", taken).answer(REQUESTS["first"])
    assert_same(answer, run("smolvlm", REQUESTS["first"], plain))
    assert (answer.done.finish_reason, answer.ids[-1]) == ("stop", stop)
