from dataclasses import replace

import pytest
import torch

from tests.support.generation import family_of, model_of, new_model, picture, request, run, user
from vlm_demo.backends.local.comparison import (
    Mismatch,
    TokenPair,
    Yardstick,
    allowed_gap,
    allowed_spread,
)
from vlm_demo.core.events import Token

USUAL = {1: -0.70, 2: -0.71, 3: -5.0, 4: -6.0, 5: -7.0, 6: -7.01, 7: -20.0}


def scored(scores):
    ranked = sorted(scores.items(), key=lambda item: -item[1])
    return Token(1, b"a", scores.get(1), tuple(Token(n, b"", score) for n, score in ranked))


def step(changes):
    return TokenPair(scored(USUAL), scored(USUAL | changes))


def test_a_near_tie_that_flips_costs_little():
    flipped = step({1: -0.71, 2: -0.70})
    assert not flipped.same_choice and 0 < flipped.spread < flipped.gap < 0.011


def test_the_same_scores_on_other_tokens_are_a_gap():
    assert step({2: -5.0, 3: -0.71}).gap > 2


def test_a_token_that_only_one_side_lists_counts():
    assert step({99: -6.5}).spread == pytest.approx(13.5 / 8**0.5)


def test_the_gap_is_the_largest_difference_among_the_top_five():
    assert step({3: -5.5, 4: -6.1, 7: -30.0}).gap == pytest.approx(0.5)


def test_the_tolerance_follows_the_noise_up_to_a_limit():
    limits = [allowed_gap(dtype) for dtype in ("float32", "float16", "bfloat16")]
    assert limits == [0.001, 0.2, 1.5] and allowed_spread("bfloat16", 99) == limits[-1]
    yardstick = Yardstick((), 0.1, allowed_spread("bfloat16", 0.1))
    measured = [yardstick.allowing(rounding).tolerance for rounding in ("none", "int8", "int4")]
    assert measured == sorted(set(measured)) and measured[0] == pytest.approx(0.251)


FORCED = replace(request(user(picture(), "What?")), forced_tokens=(40, 41, 42))


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava_onevision", "gemma3"])
def test_the_expected_scores_are_float32s_and_the_model_stays_narrow(architecture):
    narrow = new_model(architecture, dtype=torch.bfloat16)
    wide = new_model(architecture, dtype=torch.bfloat16).float()
    found, exact = (Yardstick.measure(m, family_of(architecture), [FORCED]) for m in (narrow, wide))
    assert exact.judge(*found.expected) and exact.noise == 0 < found.noise
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("architecture", ["qwen2_vl", "llava", "internvl"])
def test_an_answer_may_hold_a_pictures_placeholder(architecture):
    family = family_of(architecture)
    asked = replace(FORCED, forced_tokens=(40, family.config.image_token_id, 42), top_logprobs=50)
    yardstick = Yardstick.measure(model_of(architecture), family, [asked])
    assert yardstick.judge((asked, run(architecture, asked).of(Token)))


def test_a_device_that_multiplies_wrongly_earns_no_wider_tolerance():
    model = new_model("llava", dtype=torch.bfloat16)
    model.lm_head.register_forward_pre_hook(
        lambda _, given: given[0].roll(int(given[0].dtype == torch.bfloat16), -1)
    )
    with pytest.raises(Mismatch, match="more than rounding explains"):
        Yardstick.measure(model, family_of("llava"), [FORCED])
