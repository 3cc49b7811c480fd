"""The 8-bit decoder stays close to float32, and gives the same scores in any company."""

from dataclasses import replace

import pytest
import torch

from tests.support.engine import Engine, scores
from tests.support.generation import assistant, clip, new_model, picture, request, run, user
from tests.support.miniatures import ARCHITECTURES
from vlm_demo.backends.local.engine.key_values import CacheShape
from vlm_demo.core.errors import ModelError

pytestmark = pytest.mark.slow

FIRST = user(picture(), "What is this?")


def ask(*turns, owner="", **options):
    return replace(request(*turns, **{"top_logprobs": 3, "max_tokens": 6} | options), owner=owner)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_stays_close_to_float32(architecture, tmp_path):
    asked = ask(user(picture(), clip(2), "What is this?"))
    expected = run(architecture, asked)
    forced = replace(asked, forced_tokens=tuple(expected.ids))
    found = Engine(architecture, converted=tmp_path).answer(forced)
    gaps = torch.tensor(scores(found)) - torch.tensor(scores(expected))
    assert 1e-4 < gaps.abs().mean() < 0.1


@pytest.mark.parametrize("architecture", ["qwen3_vl", "smolvlm"])
def test_scores_do_not_depend_on_who_else_is_there(architecture, tmp_path):
    requests = [
        ask(FIRST, owner="a", max_tokens=20),
        ask(user("Go on."), owner="b", max_tokens=520),  # outgrows the batch's block
        ask(user(picture((700, 400)), "Long " * 120), owner="c", detail="medium"),
        ask(user("Short " * 90), owner="d", max_tokens=2),
        ask(user("Hello?"), owner="e", max_tokens=500),
    ]
    engine = Engine(architecture, converted=tmp_path, cache=0)
    alone = [scores(engine.answer(each)) for each in requests]
    assert [scores(answer) for answer in engine.answers(*requests)] == alone
    assert any(rows.count(1) > 2 for rows in engine.passes)


def test_the_rest_of_a_batch_close_ranks_in_its_block(tmp_path, monkeypatch):
    lengths = {"a": 3, "b": 12, "c": 6, "d": 12}
    requests = [ask(user(name * 5), owner=name, max_tokens=n) for name, n in lengths.items()]
    engine = Engine("llava", converted=tmp_path, cache=0)
    alone = [scores(engine.answer(each)) for each in requests]
    batches, empty = [], CacheShape.empty

    def counted(shape, tokens, *batch):
        batches.extend(batch)
        return empty(shape, tokens, *batch)

    monkeypatch.setattr(CacheShape, "empty", counted)
    assert [scores(answer) for answer in engine.answers(*requests)] == alone
    assert {rows.count(1) for rows in engine.passes} >= {4, 3, 2}
    assert batches == [4]


def test_a_prompt_is_read_in_the_same_chunks_in_company(tmp_path):
    """A chunk of one row takes another kernel, which adds in another order."""
    engine = Engine("llava", converted=tmp_path, cache=0)
    around = len(engine.job(ask(user("a"))).prompt.token_ids) - 1
    short, long = ask(user("a" * (255 - around)), owner="a"), ask(user("b" * 512), owner="b")
    assert len(engine.job(short).prompt.token_ids) == 255
    engine.answer(long)
    alone = [rows for [rows] in engine.passes if rows > 1]
    engine.passes.clear()
    engine.answers(short, long)
    assert [rows for each in engine.passes for rows in each if rows > 1] == [255, *alone]


def test_a_prefix_from_a_batch_is_reused_and_holds_only_its_own_memory(tmp_path):
    again = ask(FIRST, assistant("A cat."), user("Are you sure?"))
    cold = Engine("qwen2_vl", converted=tmp_path).answer(again)
    engine = Engine("qwen2_vl", converted=tmp_path)
    first, _ = engine.answers(ask(FIRST), ask(user("Hello?"), max_tokens=30))
    kept = engine.caches._prefixes
    held = [prefix.block.untyped_storage().nbytes() for prefix in kept]
    assert held == [prefix.nbytes + 64 for prefix in kept]  # with room to align it
    warm = engine.answer(again)
    assert warm.done.usage.cached_tokens >= first.done.usage.prompt_tokens
    assert scores(warm) == scores(cold)


def test_a_value_that_is_not_finite_is_not_rounded_out_of_sight(tmp_path):
    model = new_model("llava")
    engine = Engine("llava", model, converted=tmp_path)
    sound, spoilt = ask(user("aaa"), owner="a"), ask(user("zzz"), owner="b")
    expected = engine.answer(sound)
    [token] = {*engine.job(spoilt).prompt.token_ids} - {*engine.job(sound).prompt.token_ids}
    model.get_input_embeddings().weight.data[token, 5] = torch.inf
    jobs = engine.add(sound), engine.add(spoilt)
    assert engine.finish(jobs[0]).ids == expected.ids
    assert isinstance(engine.outcomes[jobs[1]], ModelError)
