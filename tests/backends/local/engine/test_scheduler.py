"""Who runs when, what is read only once, and what a cancel or a failure leaves behind."""

import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.engine import Engine, assert_same
from tests.support.generation import assistant, clip, drain, new_model, picture, request, run, user
from vlm_demo.backends.local.engine import scheduler
from vlm_demo.backends.local.engine.decoder import SharedSpan
from vlm_demo.backends.local.engine.key_values import CacheShape
from vlm_demo.core.errors import ModelError

pytestmark = pytest.mark.slow

SMOL = "idefics3"
PAGE = picture((700, 700))
PAGE_LAYERS = 10  # five tiles, through two layers each
ENDLESS = request(user("Count."), max_tokens=5000)


def about(text, page=PAGE, **options):
    return request(user(page, text), detail="medium", **options)


def ahead(page=PAGE):
    return replace(about("?", page), background=True)


def written(job):
    return len(job.streamer.token_ids)


@pytest.fixture
def engine():
    return Engine(SMOL)


def test_progress_names_each_picture_that_needs_reading(engine):
    pages = user(picture(label="page 1 of 2"), picture(seed=1, label="page 2 of 2"), "Total?")
    first = engine.answer(request(pages))
    later = engine.answer(request(pages, assistant("5"), user(clip(1), "And here?")))
    assert first.statuses == ["Reading page 1 of 2", "Reading page 2 of 2", "Reading the question"]
    assert later.statuses == ["Reading the video, frame 1 of 1", "Reading the question"]


def test_a_follow_up_reuses_the_answer_too(engine):
    first = engine.answer(about("What?"))
    continued = engine.answer(replace(about("What?"), forced_tokens=(220, 40, 41, 42)))
    assert continued.text == " IJK"
    follow_up = replace(about(""), turns=(user(PAGE, "What?"), assistant("IJK"), user("Why?")))
    answer = engine.answer(follow_up)
    assert answer.done.usage.cached_tokens == first.done.usage.prompt_tokens + 3
    assert_same(answer, run(SMOL, follow_up))


def test_a_cancelled_answer_stays_cached_for_the_request_that_continues_it(engine):
    started = replace(about("What?", max_tokens=500), answer_prefix="1.")
    job = engine.add(started)
    engine.step_until(lambda: written(job) == 8)
    job.cancelled.set()
    cut = engine.finish(job)
    assert (cut.done.finish_reason, cut.done.usage.completion_tokens) == ("cancelled", 8)
    longer = replace(about("What?"), answer_prefix="1." + cut.text[:5] + "\n2.")
    answer = engine.answer(longer)
    assert answer.done.usage.cached_tokens == cut.done.usage.prompt_tokens + 5
    assert_same(answer, run(SMOL, longer))


@pytest.mark.parametrize("cache", [0, 10**8])
def test_simultaneous_requests_read_a_shared_picture_and_prefix_once(cache):
    engine = Engine(SMOL, cache=cache)
    chains = [about("Think it through.", temperature=1, seed=seed) for seed in range(5)]
    requests = [*chains, about("Answer.")]
    answers = engine.answers(*requests)
    assert engine.vision_layers == PAGE_LAYERS
    assert engine.rows < 1.6 * answers[0].done.usage.prompt_tokens
    assert [1] * 6 in engine.passes
    for answer, asked in zip(answers, requests, strict=True):
        assert_same(answer, run(SMOL, asked))


def test_a_picture_is_not_read_again_under_another_system_prompt(engine):
    engine.answer(about("What?"))
    moved = replace(about(""), turns=(user("Look closely. ", PAGE, "What?"),))
    assert_same(engine.answer(moved), run(SMOL, moved))
    assert engine.vision_layers == PAGE_LAYERS


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "llava_onevision", SMOL])
def test_a_new_picture_and_a_long_prompt_never_hold_up_an_answer(architecture):
    engine = Engine(architecture)
    talking = engine.add(ENDLESS)
    engine.step()
    reading = engine.add(request(user(picture(), "word " * 120)))
    while reading not in engine.outcomes:
        tokens, layers = written(talking), engine.vision_layers
        engine.step()
        assert written(talking) == tokens + 1
        assert engine.vision_layers <= layers + 1
    assert max(map(max, engine.passes)) == 256


def test_a_gpu_reads_a_whole_picture_in_one_step(engine):
    engine.scheduler._vision_layers = scheduler._GPU_VISION_LAYERS
    job = engine.add(about("What?"))
    engine.step_until(lambda: engine.vision_layers)
    assert engine.vision_layers == PAGE_LAYERS
    assert_same(engine.finish(job), run(SMOL, about("What?")))


def test_a_follow_up_overtakes_somebody_elses_page(engine):
    engine.answer(about("What?"))
    page = engine.add(about("What?", picture((700, 700), seed=1)))
    engine.answer(about("Why?", max_tokens=2))
    assert written(page) == 0


def test_those_waiting_on_a_cancelled_reader_go_on_from_where_it_was(engine):
    leader, follower = engine.add(about("What?")), engine.add(about("Why?"))
    engine.step_until(lambda: engine.vision_layers == 3)
    leader.cancelled.set()
    assert_same(engine.finish(follower), run(SMOL, about("Why?")))
    assert engine.outcomes[leader].finish_reason == "cancelled"
    assert engine.vision_layers == PAGE_LAYERS


def test_only_the_latest_abandoned_picture_stays_half_read(engine):
    pages = [picture((700, 700), seed) for seed in (1, 2)]
    kept = weakref.ref(pages[0].image)
    for total in (3, 6):
        job = engine.add(about("What?", pages.pop(0)))
        engine.step_until(lambda total=total: engine.vision_layers == total)
        job.cancelled.set()
        engine.finish(job)
    engine.outcomes.clear()
    assert kept() is None
    engine.answer(about("Why?", picture((700, 700), seed=2)))
    assert engine.vision_layers == 3 + PAGE_LAYERS


def test_reading_ahead_leaves_only_the_question(engine):
    assert engine.answer(ahead()).done.usage.completion_tokens == 0
    answer = engine.answer(about("What is it?"))
    assert engine.vision_layers == PAGE_LAYERS
    [places] = engine.family.places(engine.family.prompt(about("What is it?")))
    assert answer.done.usage.cached_tokens > places[-1]
    assert_same(answer, run(SMOL, about("What is it?")))


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_next"])
def test_reading_ahead_stands_still_for_a_real_request_and_then_resumes(architecture):
    engine, alone = Engine(architecture), Engine(architecture)
    early = replace(request(user(picture(), "?")), background=True)
    other = request(user(picture(seed=1), "Now!"))
    alone.answer(other)
    job = engine.add(early)
    engine.step_until(lambda: engine.vision_layers == 1)
    assert_same(engine.answer(other), run(architecture, other))
    assert engine.vision_layers == 1 + alone.vision_layers and job not in engine.outcomes
    assert engine.finish(job).done.finish_reason == "stop"
    real = request(user(picture(), "What is it?"))
    assert_same(engine.answer(real), run(architecture, real))
    assert engine.vision_layers == 2 * alone.vision_layers


@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("stage", ["vision", "prefill"])
def test_a_real_request_takes_over_what_was_read_ahead(monkeypatch, stage, cancelled):
    monkeypatch.setattr(scheduler, "_CPU_CHUNK_TOKENS", 32)
    engine = Engine(SMOL)
    job = engine.add(ahead())
    engine.step_until(lambda: engine.vision_layers == 5 if stage == "vision" else engine.rows > 64)
    rows = engine.rows
    if cancelled:
        job.cancelled.set()
        engine.step()
    answer = engine.answer(about("What?"))
    assert (engine.vision_layers, answer.done.usage.cached_tokens) == (PAGE_LAYERS, rows)
    assert_same(answer, run(SMOL, about("What?")))


def test_the_number_and_the_size_of_running_sequences_are_bounded():
    short = request(user("Hello?"))
    roomy, tight = Engine(SMOL), Engine(SMOL, cache=150_000, working=150_000)
    for engine, most in ((roomy, scheduler.MAX_SEQUENCES), (tight, 2)):
        for _ in range(most):
            assert engine.scheduler.has_room(engine.job(short))
            engine.add(short)
        assert not engine.scheduler.has_room(engine.job(short))
    none = Engine(SMOL, cache=0, working=0)
    assert none.scheduler.has_room(none.job(ENDLESS))


def test_running_sequences_borrow_from_the_cache():
    engine = Engine(SMOL, cache=300_000, working=0)
    for text in ("One", "Two"):
        engine.answer(request(user(text)))
    held = engine.caches.nbytes
    engine.add(request(user("Five")))
    engine.add(request(user("Six")))
    engine.step()
    assert engine.caches.nbytes == held / 2


def test_a_cancel_leaves_the_rest_of_the_batch_untouched(engine):
    stopped, going = engine.add(ENDLESS), engine.add(request(user("Hello?")))
    engine.step_until(lambda: written(going) == 2)
    stopped.cancelled.set()
    assert_same(engine.finish(going), run(SMOL, request(user("Hello?"))))
    assert engine.outcomes[stopped].usage.completion_tokens == 2


def fail_when(monkeypatch, owner, name, condition):
    working = getattr(owner, name)

    def broken(*args, **kwargs):
        if condition(*args):
            raise torch.OutOfMemoryError("full")
        return working(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("where", ["tower", "cache", "layer"])
def test_running_out_of_memory_fails_one_request_with_advice(engine, monkeypatch, where):
    hello, large = request(user("Hello?"), max_tokens=30), about("word " * 30)
    engine.answer(request(user("Earlier")))
    with monkeypatch.context() as patch:
        if where == "tower":
            fail_when(patch, engine.model.model.connector, "forward", lambda _: True)
        elif where == "cache":
            fail_when(patch, CacheShape, "empty", lambda _, capacity: capacity > 256)
        else:
            last = engine.scheduler._decoder._layers[-1]
            fail_when(patch, last, "forward", lambda hidden, *_: len(hidden) > 100)
        small, failing = engine.add(hello), engine.add(large)
        engine.finish(failing)
    assert isinstance(engine.outcomes[failing], ModelError)
    assert "out of memory; use a lower detail" in str(engine.outcomes[failing])
    assert engine.caches.nbytes == 0 and small not in engine.outcomes
    assert_same(engine.finish(small), run(SMOL, hello))
    assert_same(engine.answer(large), run(SMOL, large))


def test_output_that_is_not_finite_fails_only_its_own_request_and_is_not_cached():
    model = new_model(SMOL)
    engine = Engine(SMOL, model)
    model.get_input_embeddings().weight.data[engine.family.vocabulary.encode("§")[-1]] = torch.nan
    bad, good = engine.add(request(user("Hello§"))), engine.add(request(user("Hello?")))
    engine.step()
    assert "not finite" in str(engine.outcomes[bad]) and not drain(bad.streamer).ids
    assert engine.caches.nbytes == 0
    assert_same(engine.finish(good), run(SMOL, request(user("Hello?"))))


def test_answers_that_share_a_page_attend_to_it_together_and_keep_their_own_caches(monkeypatch):
    sizes, finish = [], SharedSpan.finish
    monkeypatch.setattr(SharedSpan, "finish", lambda self: sizes.append(self.rows) or finish(self))
    engine = Engine(SMOL)
    lengths = {"What?": 20, "What is the total?": 60, "Why?": 90}  # the host leaves first
    requests = [about(text, max_tokens=n, top_logprobs=2) for text, n in lengths.items()]
    requests.insert(1, request(user("Unrelated."), max_tokens=90))
    for answer, asked in zip(engine.answers(*requests), requests, strict=True):
        assert_same(answer, run(SMOL, asked))
    assert set(sizes) == {2, 3}


def test_a_nan_does_not_spread_to_those_who_share_a_page():
    model = new_model(SMOL)
    engine, poisoned = Engine(SMOL, model), 150
    model.get_input_embeddings().weight.data[poisoned] = torch.nan
    bad = engine.add(replace(about("Why?"), forced_tokens=(40, 41, poisoned, 42)))
    assert_same(engine.answer(about("What?")), run(SMOL, about("What?")))
    assert "not finite" in str(engine.outcomes[bad])


def test_a_processor_that_disagrees_with_the_tower_is_named(engine):
    engine.model.model.connector.register_forward_hook(lambda _m, _a, output: output[:, 1:])
    job = engine.add(about("What?"))
    engine.finish(job)
    assert "made 75 tokens of the picture, but its processor expects 80" in str(
        engine.outcomes[job]
    )


def test_one_picture_does_not_wait_for_all_of_an_earlier_document(engine):
    pages = [picture((700, 700), seed=seed) for seed in range(1, 9)]
    document = engine.add(request(user(*pages, "Total?"), detail="medium"))
    single = engine.add(about("What?"))
    engine.step_until(lambda: written(single))
    assert engine.vision_layers < 4 * PAGE_LAYERS
    assert engine.finish(document).done.finish_reason == "length"


def asked_by(owner, asked):
    return replace(asked, owner=owner)


@pytest.mark.parametrize("earlier", [about("What?"), ahead()], ids=["answered", "read ahead"])
def test_only_its_owner_gains_from_what_has_been_read(engine, earlier):
    engine.answer(asked_by("ada", earlier))
    rows = engine.rows
    other = engine.answer(asked_by("bob", about("What?", max_tokens=1)))
    assert (other.done.usage.cached_tokens, engine.vision_layers) == (0, 2 * PAGE_LAYERS)
    assert engine.rows - rows == other.done.usage.prompt_tokens
    for owner in ("ada", "bob"):
        own = engine.answer(asked_by(owner, about("Why?")))
        assert own.done.usage.cached_tokens > 80 and engine.vision_layers == 2 * PAGE_LAYERS
        assert_same(own, run(SMOL, about("Why?")))


@pytest.mark.parametrize("asked", [about("What?"), request(user("A secret. " * 20))])
def test_two_owners_at_once_share_no_work_but_one_budget(monkeypatch, asked):
    monkeypatch.setattr(SharedSpan, "finish", lambda _: pytest.fail("they attend together"))
    alone = Engine(SMOL)
    alone.answer(asked)
    both = Engine(SMOL, cache=alone.caches.nbytes * 3 // 2)
    both.answers(asked_by("ada", asked), asked_by("bob", asked))
    assert (both.vision_layers, both.rows) == (2 * alone.vision_layers, 2 * alone.rows)
    assert 0 < both.caches.nbytes <= both.caches.budget
