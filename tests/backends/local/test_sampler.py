from dataclasses import replace

import pytest
import torch

from tests.support.engine import Engine, assert_same
from tests.support.generation import new_model, request, run, user
from vlm_demo.backends.local.sampler import Sampler, choosers
from vlm_demo.core.options import Sampling


def ask(**sampling):
    return request(user("Go on."), top_logprobs=2, max_tokens=24, **sampling)


@pytest.fixture(scope="module")
def engine():
    return Engine("llava")


def test_presence_and_frequency_count_only_the_answers_tokens():
    asked = ask(presence_penalty=0.5, frequency_penalty=0.25)
    [penalise] = choosers(asked, 2, None, [])
    assert penalise(torch.tensor([[0, 1]]), torch.zeros(1, 4)).tolist() == [[0, 0, 0, 0]]
    scores = penalise(torch.tensor([[0, 1, 1, 2, 2, 2]]), torch.zeros(1, 4))
    assert scores.tolist() == [[0, -0.75, -1.25, 0]]


@pytest.mark.parametrize(
    ("sampling", "drawn"),
    [({"top_k": 2}, {0, 1}), ({"top_k": 10**30}, {0, 1, 2}), ({"top_k": 2, "top_p": 0.55}, {0})],
)
def test_top_k_comes_before_top_p(sampling, drawn):
    sampler = Sampler(Sampling(temperature=1, seed=0, **sampling))
    assert {sampler.draw(torch.tensor([0.5, 0.3, 0.2]).log()) for _ in range(200)} == drawn


@pytest.mark.parametrize(
    "sampling",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 2},
        {"temperature": 2, "top_k": 3, "seed": 1, "frequency_penalty": 1},
    ],
)
def test_each_option_changes_both_engines_alike_and_leaves_the_scores_raw(engine, sampling):
    answer = run("llava", ask(**sampling))
    assert answer.ids != run("llava", ask()).ids
    assert_same(engine.answer(ask(**sampling)), answer)
    assert_same(run("llava", replace(ask(), forced_tokens=tuple(answer.ids))), answer)


def test_a_requests_repetition_penalty_replaces_the_checkpoints():
    plain, taken = new_model("llava"), new_model("llava")
    plain.generation_config.repetition_penalty = taken.generation_config.repetition_penalty = 2.0
    unpenalised = run("llava", ask())
    assert run("llava", ask(), plain).ids != unpenalised.ids
    assert_same(run("llava", ask(repetition_penalty=1), plain), unpenalised)
    assert_same(Engine("llava", taken).answer(ask(repetition_penalty=1)), unpenalised)
