import pytest

from vlm_demo.core.events import Token
from vlm_demo.diagnostics.parity import Parity, Step
from vlm_demo.diagnostics.tolerance import default_tolerance

USUAL = {1: -0.70, 2: -0.71, 3: -5.0, 4: -6.0, 5: -7.0, 6: -7.01, 7: -20.0}


def scored(scores):
    ranked = sorted(scores.items(), key=lambda item: -item[1])
    return Token(1, b"a", scores.get(1), tuple(Token(n, b"", score) for n, score in ranked))


def parity(*engine_scores):
    steps = tuple(Step(scored(USUAL), scored(scores)) for scores in engine_scores)
    return Parity("tiny", "float32", "none", 0.05, steps, ())


def test_a_near_tie_that_flips_is_no_mismatch():
    result = parity(USUAL | {1: -0.71, 2: -0.70}, USUAL | {5: -7.01, 6: -7.0})
    assert result.match
    assert [step.same_choice for step in result.steps] == [False, True]
    assert result.max_gap == pytest.approx(0.01)


def test_the_same_scores_on_other_tokens_are_a_mismatch():
    assert parity(USUAL, USUAL | {2: -5.0, 3: -0.71}).first_divergence == 1


def test_a_token_that_only_one_side_ranks_highly_counts():
    assert parity(USUAL | {7: -6.5}).max_gap == pytest.approx(13.5)
    assert parity(USUAL | {99: -6.5}).max_gap == pytest.approx(13.5)


def test_tokens_below_both_top_fives_do_not_count():
    assert parity(USUAL | {7: -30.0}).max_gap == 0


def test_the_tolerance_grows_as_precision_falls():
    by_dtype = [default_tolerance(d, "none") for d in ("float32", "float16", "bfloat16")]
    by_quantising = [default_tolerance("bfloat16", q) for q in ("none", "int8", "int4")]
    assert by_dtype == sorted(set(by_dtype)) and by_quantising == sorted(set(by_quantising))
