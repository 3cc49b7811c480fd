import logging
import threading
import warnings
from collections import Counter

import pytest
import torch
from accelerate import dispatch_model

from tests.support.generation import (
    assistant,
    clip,
    drain,
    family_of,
    model_of,
    new_family,
    new_model,
    picture,
    plain_answer,
    plain_inputs,
    request,
    run,
    user,
)
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.local import reference
from vlm_demo.backends.local.jobs import EventStreamer
from vlm_demo.backends.local.sampler import Sampler
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Done, Timings, Token, Usage
from vlm_demo.core.options import Sampling

QUESTION = user(picture(), "What is this?")
PAGES = user(picture(label="page 1 of 2"), picture(seed=1, label="page 2 of 2"), "Total?")


def sampled(**sampling):
    return run("qwen2_vl", request(QUESTION, max_tokens=12, **sampling)).ids


def on_call(number, action):
    """A forward hook that acts on its module's nth call."""
    calls = []

    def hook(_module, _arguments, output):
        calls.append(None)
        return action(output) if len(calls) == number else None

    return hook


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_progress_names_each_picture_and_then_the_question():
    answer = run("idefics3", request(PAGES, assistant("5"), user(clip(2), "And here?")))
    assert answer.statuses == [
        "Reading page 1 of 2",
        "Reading page 2 of 2",
        "Reading the video, frame 1 of 2",
        "Reading the video, frame 2 of 2",
        "Reading the question",
    ]
    assert (answer.done.finish_reason, answer.done.usage.completion_tokens) == ("length", 6)
    assert answer.done.timings.first_token_s > 0


def test_the_answer_is_cut_to_the_room_left_in_the_context():
    question = request(QUESTION, max_tokens=500)
    tokens = family_of("llava").prepare(question).prompt_tokens
    done = run("llava", question, family=new_family("llava", tokens + 3)).done
    assert (done.finish_reason, done.usage) == ("length", Usage(tokens, 3))
    with pytest.raises(InputError, match=f"takes {tokens} tokens"):
        run("llava", question, family=new_family("llava", tokens))


@pytest.mark.parametrize(
    ("architecture", "listed", "written"),
    [
        ("qwen2_vl", "<|endoftext|>", "<|im_end|>"),
        ("qwen2_vl", "<|endoftext|>", "<|endoftext|>"),
        ("llava_onevision", "<|endoftext|>", "<|im_end|>"),
        ("smolvlm", "<|endoftext|>", "<end_of_utterance>"),
        ("llava", None, "</s>"),
    ],
)
def test_it_stops_on_the_templates_token_and_on_the_configs(architecture, listed, written):
    model = new_model(architecture)
    token_id = family_of(architecture).processor.tokenizer.convert_tokens_to_ids
    model.generation_config.eos_token_id = listed and token_id(listed)
    force = on_call(3, lambda logits: logits.index_fill(-1, torch.tensor(token_id(written)), 99))
    model.lm_head.register_forward_hook(force)
    answer = run(architecture, request(QUESTION), model)
    assert (answer.done.finish_reason, answer.ids[2:]) == ("stop", [token_id(written)])
    assert written not in answer.text


def test_greedy_keeps_the_checkpoints_penalty_and_reports_scores_from_before_it():
    model = new_model("qwen3_vl")
    model.generation_config.repetition_penalty = 1.5
    inputs = plain_inputs(family_of("qwen3_vl").processor, [QUESTION])
    ids, logprobs = plain_answer(model, inputs, 12)
    answer = run("qwen3_vl", request(QUESTION, max_tokens=12), model)
    assert answer.ids == ids != run("qwen3_vl", request(QUESTION, max_tokens=12)).ids
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-4)


def test_alternatives_are_the_likeliest_whatever_the_temperature():
    greedy = run("llava", request(QUESTION, top_logprobs=3)).of(Token)[0]
    hot = run("llava", request(QUESTION, top_logprobs=3, temperature=2, seed=1)).of(Token)[0]
    logprobs = [other.logprob for other in greedy.alternatives]
    assert greedy.alternatives[0] == Token(greedy.id, greedy.data, greedy.logprob)
    assert len(logprobs) == 3 and logprobs == sorted(logprobs, reverse=True)
    assert hot.alternatives == greedy.alternatives


def test_temperature_works_despite_qwens_shipped_top_k():
    answers = [sampled(temperature=1, seed=seed) for seed in (1, 2, -(2**63), None, None)]
    assert len({tuple(ids) for ids in [sampled(), *answers]}) == 6


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 2, "top_p": 0}, {"temperature": 2, "top_p": 1e-30}, {"temperature": 5e-324}],
)
def test_the_narrowest_sampling_is_greedy(sampling):
    assert sampled(**sampling) == sampled()


def test_draws_follow_temperature_and_then_top_p():
    sampler = Sampler(Sampling(temperature=0.5, top_p=0.9, seed=0))
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()  # squared: 68%, 25%, 6% and 1%
    counts = Counter(sampler.draw(logits) for _ in range(2000))
    assert set(counts) == {0, 1}
    assert counts[0] / 2000 == pytest.approx(25 / 34, abs=0.03)


def test_a_seed_holds_while_others_use_the_global_generator():
    alone = sampled(temperature=1, seed=7)

    def draw(*_):
        torch.rand(3)

    with model_of("qwen2_vl").lm_head.register_forward_hook(draw):
        assert sampled(temperature=1, seed=7) == alone
    before = torch.get_rng_state()
    sampled(temperature=1, seed=7)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_is_warned_about(architecture, caplog, monkeypatch):
    model, family = new_model(architecture), family_of(architecture)
    model.generation_config.max_length = 4096
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    caplog.clear()
    with warnings.catch_warnings(action="error"):
        for sampling in ({}, {"temperature": 0.7, "top_p": 0.9}):
            run(architecture, request(user(picture(), clip(1), "?"), **sampling), model, family)
    assert caplog.messages == []


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("dtype", "advice"), [(torch.float16, "--dtype bfloat16"), (torch.float32, "damaged")]
)
def test_output_that_is_not_finite_is_an_error(value, dtype, advice):
    model = new_model("qwen2_vl", dtype=dtype)
    model.lm_head.weight.data[5, 0] = value
    with pytest.raises(ModelError, match=f"not finite.*{advice}"):
        run("qwen2_vl", request(QUESTION), model)


def test_a_failure_keeps_the_text_so_far_and_leaves_the_model_as_it_was():
    model, family = model_of("qwen2_vl"), family_of("qwen2_vl")
    whole, hooks = run("qwen2_vl", request(QUESTION)), hook_count(model)
    streamer = EventStreamer(family, timeout=0)

    def fail(_):
        raise torch.OutOfMemoryError("full")

    with model.lm_head.register_forward_hook(on_call(3, fail)), pytest.raises(RuntimeError):
        reference.generate(model, family, request(QUESTION), streamer, threading.Event())
    assert drain(streamer).text == whole.text[:2]
    assert (hook_count(model), model.model.rope_deltas) == (hooks, None)
    assert run("qwen2_vl", request(QUESTION)).ids == whole.ids


def test_a_request_cancelled_beforehand_does_nothing():
    cancelled = threading.Event()
    cancelled.set()
    tokens = family_of("llava").prepare(request(PAGES)).prompt_tokens
    answer = run("llava", request(PAGES), cancelled=cancelled)
    assert answer.events == [Done("cancelled", Usage(tokens, 0), Timings())]


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_next", "smolvlm"])
@pytest.mark.parametrize(
    ("tower", "call", "statuses", "tokens"),
    [("image", 1, 1, 0), ("text", 1, 3, 0), ("text", 3, 3, 2)],
    ids=["in a picture", "in the prefill", "in the third token"],
)
def test_a_cancel_stops_before_the_next_layer(architecture, tower, call, statuses, tokens):
    model, cancelled, late = model_of(architecture), threading.Event(), []
    part = model.get_decoder() if tower == "text" else model.get_encoder(modality="image")
    first, second = next(m for m in part.modules() if isinstance(m, torch.nn.ModuleList))
    with (
        first.register_forward_hook(on_call(call, lambda _: cancelled.set())),
        second.register_forward_hook(lambda *_: late.append(cancelled.is_set())),
    ):
        answer = run(architecture, request(PAGES), cancelled=cancelled)
    assert not any(late)
    assert (len(answer.statuses), len(answer.ids)) == (statuses, tokens)
    assert (answer.done.finish_reason, answer.done.usage.completion_tokens) == ("cancelled", tokens)
    assert len(run(architecture, request(PAGES)).ids) == 6


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_next", "smolvlm"])
def test_it_runs_in_half_precision(architecture):
    model = new_model(architecture, dtype=torch.bfloat16)
    assert len(run(architecture, request(user(picture(), clip(2), "?")), model).ids) == 6


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_onevision", "smolvlm"])
def test_a_model_spread_by_a_device_map_answers_the_same(architecture, tmp_path):
    model = new_model(architecture)
    dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    question = request(user(picture(), clip(2), "?"))
    assert run(architecture, question, model).ids == run(architecture, question).ids
