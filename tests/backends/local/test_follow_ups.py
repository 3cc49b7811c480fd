"""The reference engine goes on from a cached prefix, and gives the tokens that it would without."""

import threading
from dataclasses import replace

import pytest
import torch

from tests.support.engine import assert_same
from tests.support.generation import (
    Answer,
    assistant,
    clip,
    drain,
    family_of,
    model_of,
    picture,
    request,
    run,
    user,
)
from tests.support.miniatures import miniature
from vlm_demo.backends.families.generic import Generic
from vlm_demo.backends.local import reference
from vlm_demo.backends.local.caches import Caches
from vlm_demo.backends.local.jobs import EventStreamer

PAGE = picture()
FIRST = user(PAGE, "Its text layer. " * 6, "What is this?")
TUNED = ("qwen2_vl", "qwen3_vl", "llava_onevision", "idefics3")
# Plain, with positions of its own, a sliding window, recurrent, convolved, and cross-attention.
CACHES = ("mistral3", "glm4v", "gemma3", "qwen3_5", "lfm2_vl", "mllama")


def ask(*turns):
    return request(*turns, top_logprobs=2, max_tokens=3)


def cached(architecture, asked, caches, cancelled=None):
    family = family_of(architecture)
    streamer, cancelled = EventStreamer(family, 0, asked), cancelled or threading.Event()
    model = model_of(architecture)
    streamer.send(reference.generate(model, family, asked, streamer, cancelled, None, caches))
    return drain(streamer)


def reused(architecture, asked, caches):
    answer = cached(architecture, asked, caches)
    assert_same(answer, run(architecture, asked))
    return answer.done.usage.cached_tokens


@pytest.mark.parametrize("architecture", [*TUNED, *CACHES])
def test_with_conversations_interleaved(architecture):
    caches, family = Caches(10**8), family_of(architecture)
    [places] = family.places(family.prompt(ask(FIRST)))
    assert reused(architecture, ask(FIRST), caches) == 0
    twin = ask(user(picture(seed=1), *FIRST.parts[1:]))  # the very same token ids
    assert reused(architecture, twin, caches) <= places[0]
    cached(architecture, ask(user("Hello?")), caches)  # which has other positions, on a Qwen
    assert (
        reused(architecture, ask(FIRST, assistant("A cat."), user("Why?")), caches)
        > places[-1] + 64
    )
    assert reused(architecture, ask(user(PAGE, "And this?")), caches) > places[-1]
    another = ask(FIRST, assistant("A cat."), user(picture((90, 160), 2), "And this?"))
    assert (reused(architecture, another, caches) > places[-1]) == (architecture != "mllama")


def test_only_a_new_video_is_read():
    caches, later = Caches(10**8), ask(FIRST, assistant("A cat."), user(clip(), "What moves?"))
    cached("qwen2_5_vl", ask(FIRST), caches)
    answer = cached("qwen2_5_vl", later, caches)
    assert_same(answer, run("qwen2_5_vl", later))
    assert answer.statuses == ["Reading the video", "Reading the question"]


def test_the_answer_is_reused_too_and_only_by_its_owner():
    caches = Caches(10**8)
    first = cached("idefics3", replace(ask(FIRST), forced_tokens=(220, 40, 41, 42)), caches)
    follow_up = ask(FIRST, assistant("IJK"), user("Why?"))
    other = cached("idefics3", replace(follow_up, owner="bob"), caches)
    assert (other.done.usage.cached_tokens, other.statuses[0]) == (0, "Reading the picture")
    assert reused("idefics3", follow_up, caches) == first.done.usage.prompt_tokens + 3


@pytest.mark.parametrize("architecture", ["llava", "gemma3"])
def test_the_budget_holds_and_no_picture_is_cut_in_two(architecture):
    roomy = Caches(10**8)
    cached(architecture, ask(FIRST), roomy)
    for share in (0.2, 0.7):
        tight = Caches(int(roomy.nbytes * share))
        for _ in range(2):
            reused(architecture, ask(FIRST), tight)
            assert tight.nbytes <= tight.budget


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen3_5"])
def test_a_stop_between_two_layers_leaves_a_sound_cache(architecture):
    caches, cancelled = Caches(10**8), threading.Event()
    follow_up = ask(FIRST, assistant("A cat."), user("Why?"))
    cached(architecture, ask(FIRST), caches)
    layer = model_of(architecture).get_decoder().layers[0]
    with layer.register_forward_hook(lambda *_: cancelled.set()):
        assert cached(architecture, follow_up, caches, cancelled).done.finish_reason == "cancelled"
    assert reused(architecture, follow_up, caches) > 64


@pytest.mark.parametrize("architecture", ["qwen2_vl", "mistral3"])
def test_so_does_one_in_a_first_question(architecture):
    caches, cancelled = Caches(10**8), threading.Event()
    layer = model_of(architecture).get_decoder().layers[0]
    with layer.register_forward_hook(lambda *_: cancelled.set()):
        assert cached(architecture, ask(FIRST), caches, cancelled).done.finish_reason == "cancelled"
    assert reused(architecture, ask(FIRST), caches) == 0


@pytest.fixture
def twice(make_pool, tmp_path):
    """Through the pool. Gives the tokens that the second answer reused, and the notes."""

    def answer(architecture):
        name = str(miniature(architecture))
        pool = make_pool(engine="reference", dtype="float32", data_dir=tmp_path, probe=True)
        for _ in range(2):
            found = Answer(list(pool.backend(name).stream(ask(FIRST))))
            assert_same(found, run(architecture, ask(FIRST)))
        return found.done.usage.cached_tokens, " ".join(pool.status(name).notes)

    return answer


def test_a_generic_model_proves_that_its_cache_can_be_reused(twice):
    tokens, notes = twice("qwen3_5")
    assert tokens > 64 and "follow-up" not in notes


def test_one_that_fails_to_reads_everything_again_and_says_why(twice, monkeypatch):
    def from_zero(self, model, prompt):
        return torch.zeros(1, len(prompt.token_ids), dtype=torch.long)

    monkeypatch.setattr(type(family_of("gemma3")), "positions", from_zero)
    tokens, notes = twice("gemma3")
    assert tokens == 0 and "reads everything again: this model's cache failed its probe" in notes


def test_one_that_cannot_add_a_picture_to_its_cache_reuses_the_rest(
    make_pool, monkeypatch, tmp_path
):
    def blind(self, model, prompt, views):
        return self.text_inputs(prompt)

    monkeypatch.setattr(Generic, "partial_inputs", blind)
    pool = make_pool(engine="reference", dtype="float32", data_dir=tmp_path, probe=True)
    backend, counts = pool.backend(str(miniature("mistral3"))), []
    for parts in (["Why?"], ["How?"], [picture(seed=2), "And this?"]):
        asked = ask(FIRST, assistant("A cat."), user(*parts))
        found = Answer(list(backend.stream(asked)))
        assert_same(found, run("mistral3", asked))
        counts.append(found.done.usage.cached_tokens)
    assert counts[0] == counts[2] == 0 < counts[1]


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("t5gemma2", "does not hold the prompt"), ("paligemma", "depends on the rest of the prompt")],
)
def test_some_models_have_no_prefix(twice, architecture, reason):
    tokens, notes = twice(architecture)
    assert tokens == 0 and reason in notes
