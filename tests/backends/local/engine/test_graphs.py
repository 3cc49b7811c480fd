"""Decoding through CUDA graphs, here with a stand-in for capture and replay."""

from dataclasses import replace

import pytest
import torch

from tests.support import cuda_graphs
from tests.support.engine import Engine, assert_same
from tests.support.generation import assistant, new_model, picture, request, run, user
from vlm_demo.backends.local.engine import decoder
from vlm_demo.backends.local.engine.kernels import Kernels

ASKED = request(user(picture(), "What is this?"), top_logprobs=2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def graphs(monkeypatch):
    return cuda_graphs.imitate(monkeypatch)


def graphed(architecture="llava", model=None, batch=10**7, **options):
    return Engine(architecture, model, Kernels(), batch=batch, **options)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava"])
def test_answers_that_join_and_leave_a_batch_get_the_references_tokens(
    architecture, device, request
):
    if device == "cpu":
        request.getfixturevalue("graphs")
    engine = graphed(architecture, device=device)
    asked = [ASKED, *(ask(f"Count {'on ' * n}", 16 - 2 * n) for n in range(5))]
    jobs = []
    for each in asked:
        jobs.append(engine.add(each))
        engine.step()
    for job, each in zip(jobs, asked, strict=True):
        assert_same(engine.finish(job), run(architecture, each))
    assert not any(1 in rows for rows in engine.passes)  # no token was written eagerly


def ask(text, tokens):
    return request(user(text), top_logprobs=2, max_tokens=tokens)


def test_a_size_is_captured_once_and_an_answer_can_outgrow_it(graphs):
    engine, long = graphed(), ask("x" * 215, 40)
    for _ in range(2):
        assert_same(engine.answer(long), run("llava", long))
    assert len(graphs) == 2 and sum(graph.replays for graph in graphs) == 39 + 40


def test_what_a_graph_wrote_is_cached_for_the_follow_up(graphs):
    engine = graphed("idefics3")
    first = engine.answer(replace(ASKED, forced_tokens=(220, 40, 41, 42)))
    follow_up = replace(ASKED, turns=(*ASKED.turns, assistant("IJK"), user("Why?")))
    answer = engine.answer(follow_up)
    assert answer.done.usage.cached_tokens == first.done.usage.prompt_tokens + 3
    assert_same(answer, run("idefics3", follow_up))


def test_a_batch_too_large_for_the_buffer_is_decoded_eagerly(graphs):
    engine = graphed(batch=2 * 256 * 512)  # one row
    asked = ask("One", 4), ask("Two", 8)
    for answer, each in zip(engine.answers(*asked), asked, strict=True):
        assert_same(answer, run("llava", each))
    assert [1, 1] in engine.passes and [graph.replays for graph in graphs] == [4]


def test_a_failed_capture_is_told_once_and_decoding_goes_on(graphs, monkeypatch, caplog):
    logits = decoder.EagerDecoder.logits
    monkeypatch.setattr(
        decoder.EagerDecoder,
        "logits",
        lambda self, rows: logits(self, rows + 0 * rows.sum().item()),
    )
    assert_same(graphed().answer(ASKED), run("llava", ASKED))
    assert not graphs and caplog.text.count("without a CUDA graph") == 1


def test_a_rotary_embedding_that_reads_on_the_host_is_no_obstacle(graphs):
    model = new_model("llava")
    model.get_decoder().rotary_emb.register_forward_pre_hook(
        lambda _, given: given[1].max().item() and None
    )
    assert_same(graphed(model=model).answer(ASKED), run("llava", ASKED))
    assert graphs


def test_a_nan_does_not_outlast_its_answer(graphs):
    model, poisoned = new_model("llava"), 150
    engine = graphed(model=model)
    model.get_input_embeddings().weight.data[poisoned] = torch.nan
    bad = engine.add(replace(ask("A longer question", 4), forced_tokens=(40, poisoned, 41)))
    engine.finish(bad)
    assert "not finite" in str(engine.outcomes[bad])
    assert_same(engine.answer(ask("Hi", 4)), run("llava", ask("Hi", 4)))
