import json
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.blueprints import BLUEPRINTS
from tests.support.files import text_picture, write_pdf
from tests.support.generation import noise
from tests.support.hosting import copy_of, edit_json
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.local.engine.decoder import EagerDecoder

pytestmark = pytest.mark.slow


@pytest.fixture
def parity(command, tmp_path):
    noise((300, 200)).save(tmp_path / "noise.png")

    def run(*flags, model="idefics3", file=tmp_path / "noise.png"):
        folder = miniature(model) if model in BLUEPRINTS else model
        usual = ["--device", "cpu", "--dtype", "float32", "--detail", "low", "--max-tokens", 6]
        return command("parity", file, "-q", "What is it?", "--model", folder, *usual, *flags)

    return run


def break_engine(monkeypatch, change):
    forward = EagerDecoder.forward
    monkeypatch.setattr(
        EagerDecoder, "forward", lambda self, chunks: forward(self, [*map(change, chunks)])
    )


def late_by_one_when_writing(chunk):
    return replace(chunk, positions=chunk.positions + (len(chunk.embeddings) == 1))


def rounded_to_bfloat16(chunk):
    return replace(chunk, embeddings=chunk.embeddings.bfloat16().float())


@pytest.mark.parametrize("model", ["idefics3", "qwen2_5_vl"])
def test_the_engine_matches_the_reference(parity, model):
    result = parity("--json", model=model)
    report = json.loads(result.out)
    assert (result.status, report["match"], report["first_divergence"]) == (0, True, None)
    assert report["tokens_compared"] == len(report["steps"]) == 6
    assert report["max_logprob_gap"] == max(step["gap"] for step in report["steps"])
    assert report["max_logprob_gap"] <= report["tolerance"] <= 0.001
    for step in report["steps"]:
        assert len(step["reference"]) == len(step["engine"]) == 5
        assert step["id"] == step["reference"][0]["id"]


@pytest.mark.parametrize(
    ("fault", "dtype", "step"),
    [(late_by_one_when_writing, "bfloat16", 1), (rounded_to_bfloat16, "float32", 0)],
)
def test_a_broken_engine_is_caught_where_it_goes_wrong(parity, monkeypatch, fault, dtype, step):
    break_engine(monkeypatch, fault)
    result = parity("--json", "--dtype", dtype)
    report = json.loads(result.out)
    assert (result.status, report["match"], report["first_divergence"]) == (1, False, step)
    assert report["tokens_compared"] == 6
    ours, theirs = (
        {each["id"]: each["logprob"] for each in report["steps"][step][side]}
        for side in ("reference", "engine")
    )
    assert all(abs(ours[n] - theirs[n]) <= report["max_logprob_gap"] for n in ours if n in theirs)


def test_the_table_marks_a_divergence_unless_the_tolerance_allows_it(parity, monkeypatch):
    break_engine(monkeypatch, late_by_one_when_writing)
    strict, lax = parity(), parity("--tolerance", 50)
    assert (strict.status, lax.status) == (1, 0)
    assert "PAST" in strict.out and "Mismatch from step 1" in strict.out
    assert "PAST" not in lax.out and "tolerance 50." in lax.out


def test_the_reference_has_an_untouched_copy_that_loads_once_the_engine_is_gone(
    parity, monkeypatch
):
    load_model, convert, models = loading.load_model, EagerDecoder.__init__, []

    def load_alone(*arguments):
        assert not any(model() for model in models)
        loaded = load_model(*arguments)
        models.append(weakref.ref(loaded.model))
        return loaded

    def spoil_and_convert(self, model, *rest):
        with torch.no_grad():
            model.lm_head.weight *= 1.1
        convert(self, model, *rest)

    monkeypatch.setattr(loading, "load_model", load_alone)
    monkeypatch.setattr(EagerDecoder, "__init__", spoil_and_convert)
    assert json.loads(parity("--json").out)["first_divergence"] == 0
    assert len(models) == 2


def test_only_the_engine_is_quantised_and_its_tolerance_is_wider(parity):
    int8 = json.loads(parity("--json", "--quantize", "int8").out)
    assert 0.001 < int8["max_logprob_gap"] <= int8["tolerance"]
    assert "strict check" in int8["notes"][-1]


def test_file_flags_apply_and_sampling_flags_do_not(parity, tmp_path):
    pdf = write_pdf(tmp_path / "locked.pdf", "ab", password="key")

    def steps(*flags):
        return json.loads(parity("--json", "--password", "key", *flags, file=pdf).out)["steps"]

    assert steps("--pages", 1, "--temperature", 2) == steps("--pages", 1) != steps("--pages", 2)


@pytest.mark.parametrize("model", ["qwen3_5", "t5gemma2", "paligemma"])
def test_a_model_that_falls_back_has_the_reference_engine_compared(parity, model):
    report = json.loads(parity("--json", model=model).out)
    assert (report["match"], report["engine"], report["tokens_compared"]) == (True, "reference", 6)
    assert "the fast one does not support" in report["notes"][0]


def test_a_fallback_is_no_match_if_the_fast_engine_was_asked_for(parity, tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    edit_json(folder / "generation_config.json", min_length=3)
    result = parity("--json", "--engine", "fast", model=folder)
    assert (result.status, result.out) == (1, "")
    assert "fell back to the reference" in result.err and "min_length" in result.err


@pytest.mark.parametrize("flags", ["--tolerance -1", "--tolerance nan"])
def test_a_comparison_that_means_nothing_is_refused(parity, flags):
    result = parity(*flags.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


@pytest.mark.real
def test_parity_holds_on_real_weights(parity, tmp_path):
    text_picture("Invoice 4821\nTotal $73.50").save(tmp_path / "invoice.png")
    result = parity("--json", model="smolvlm-256m", file=tmp_path / "invoice.png")
    report = json.loads(result.out)
    assert (result.status, report["match"]) == (0, True)
    assert report["tokens_compared"] > 1
