"""The engine behind the pool: when it is chosen, what it claims, and background requests."""

import importlib.util
import weakref
from dataclasses import replace

import pytest
import torch

from tests.support.generation import model_of
from tests.support.hosting import Gate, answer, copy_of, edit_json, question, read_until, text_of
from tests.support.miniatures import ARCHITECTURES, miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.checkpoints.loading import quantize_arguments
from vlm_demo.backends.fairness import MAX_BACKGROUND
from vlm_demo.backends.local.engine import scheduler
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.load_planning import LoadPlanner
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import GB, Gpu, Hardware, choose_engine
from vlm_demo.backends.local.machine.placement import Footprint, Placement, make_room, placements
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.events import Done, Status, Token
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings

CPU, MPS = Hardware("cpu", True), Hardware("mps", True)
CUDA = Hardware("cuda", True, (Gpu(0, "Card", 10**10, (8, 6)),))
ENDLESS = question(tokens=8000)


def ahead(colour="red"):
    return replace(question("?", colour=colour), background=True)


def reused(backend, colour="red"):
    return read_until(backend.stream(question(colour=colour)), Done).usage.cached_tokens


@pytest.fixture
def name():
    return str(miniature("llava"))


@pytest.fixture
def room_for(make_pool, tmp_path):
    entries = [ModelEntry(name=n, source=str(copy_of("llava", tmp_path / n))) for n in "ab"]
    each = make_pool(*entries).status("a").memory_gb
    return lambda count: make_pool(*entries, memory_gb=each * (count + 0.1))


@pytest.mark.parametrize(
    ("hardware", "wanted", "quantize", "chosen"),
    [
        (CPU, "auto", "none", "fast"),
        (CPU, "auto", "int8", "fast"),
        (CPU, "reference", "none", "reference"),
        (MPS, "auto", "none", "fast"),
        (CUDA, "auto", "none", "fast"),
        (CUDA, "reference", "int8", "reference"),
        (CUDA, "auto", "int4", "reference"),
    ],
)
def test_the_engine_suits_the_device(hardware, wanted, quantize, chosen):
    choice = choose_engine(hardware, wanted, quantize)
    assert (choice.value, bool(choice.notes)) == (chosen, quantize == "int4")


@pytest.mark.parametrize(
    ("hardware", "wanted", "quantize", "message"),
    [
        (CPU, "auto", "int4", "needs a CUDA GPU"),
        (CPU, "reference", "int8", "needs the fast engine"),
        (MPS, "fast", "int8", "Apple GPU"),
    ],
)
def test_a_quantisation_that_cannot_work_is_refused(hardware, wanted, quantize, message):
    with pytest.raises(InputError, match=message):
        choose_engine(hardware, wanted, quantize)


def test_quantising_on_cuda_names_the_extra(make_pool, monkeypatch, name):
    monkeypatch.setattr(devices, "detect_hardware", lambda _: CUDA)
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    with pytest.raises(InputError, match=r"install vlm-demo\[bitsandbytes\]"):
        make_pool(quantize="int4").backend(name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bitsandbytes_is_given_the_language_layers_only(architecture):
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = quantize_arguments("int4", "bfloat16")["quantization_config"]
    model, skipped = model_of(architecture), config.llm_int8_skip_modules
    linear = {m: n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    rounded = {module for module, n in linear.items() if should_convert_module(n, skipped)}
    assert rounded == set(linear) & set(model.get_decoder().modules())
    assert config.load_in_4bit and not config.load_in_8bit


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_bitsandbytes_answers(make_pool, name, quantize):
    pytest.importorskip("bitsandbytes")
    pool = make_pool(device="cuda:0", quantize=quantize)
    assert answer(pool.backend(name), question(colour="red"))
    assert (pool.status(name).engine, pool.status(name).quantize) == ("reference", quantize)


def test_the_status_tells_what_is_in_use(make_pool, name):
    pool = make_pool(quantize="int8")
    assert pool.status(name).engine == pool.backend(name).spec.engine == "fast"
    assert answer(pool.backend(name))
    status = pool.status(name)
    assert (status.engine, status.quantize, status.notes) == ("fast", "int8", ())


def test_a_generation_config_that_it_cannot_honour_falls_back_on_loading(make_pool, tmp_path):
    folder = copy_of("llava", tmp_path / "model")
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=1)
    pool = make_pool()
    backend = pool.backend(str(folder))
    assert read_until(backend.stream(ahead()), Done).finish_reason == "stop"
    text = answer(backend, question(tokens=30))
    assert len(set(text)) == len(text)
    status = pool.status(str(folder))
    assert status.engine == "reference" and "no_repeat_ngram_size" in status.notes[0]


def test_the_cache_is_counted_but_shrinks_before_a_model_is_refused(make_pool, name):
    bare = make_pool(cache_mb=0).status(name).memory_gb
    assert make_pool(cache_mb=300).status(name).memory_gb == pytest.approx(bare + 0.3)
    tight = make_pool(cache_mb=300, memory_gb=bare + 0.01)
    assert answer(tight.backend(name))
    [hosted] = [w.loaded for w in tight._workers.values()]
    assert hosted.runner.caches.budget == pytest.approx(10e6, abs=10)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_on_cuda_graphs_get_spare_memory_that_keeps_no_model_out(monkeypatch, engine):
    monkeypatch.setattr(devices, "detect_hardware", lambda _: CUDA)
    planner, capacity = LoadPlanner(Catalog.load(), Settings(engine=engine)), {"cuda:0": 48 * GB}
    options = planner.options("7B", 7e9, planner.usual, capacity)
    assert bool(options[0].batch) == (engine == "auto") and options[0].cache
    neighbour = Placement({"cuda:0": 29 * GB}, 0)
    assert make_room(options, capacity, [neighbour]) == (options[-1], [])


def test_a_model_spread_over_gpus_has_a_cache_too():
    capacity = {"cuda:0": 12 * GB, "cuda:1": 12 * GB}
    footprint = Footprint.estimate(7e9, "bfloat16").with_cache(GB, capacity)
    [spread] = placements(footprint, capacity)
    assert 0 < spread.cache < GB and max(spread.claims.values()) <= 12 * GB


def test_weights_rounded_while_loading_need_less_memory():
    whole, int8, int4 = (Footprint.estimate(8.3e9, "bfloat16", q) for q in ("none", "int8", "int4"))
    assert 8.3e9 / 2 < int4.weights < int8.weights < 0.7 * whole.weights


def test_those_beyond_the_batch_see_their_place_in_the_queue(make_pool, monkeypatch, name):
    monkeypatch.setattr(scheduler, "MAX_SEQUENCES", 2)
    backend = make_pool().backend(name)
    first, second, third, fourth = (backend.stream(ENDLESS) for _ in range(4))
    assert read_until(first, Token) and read_until(second, Token)
    assert next(fourth) == Status("Waiting: 2nd in the queue")
    first.cancel()
    assert read_until(third, Token)
    assert next(fourth) == Status("Waiting: 1st in the queue")


@pytest.mark.parametrize("method", ["add", "step"])
def test_the_thread_outlives_a_failure_of_the_engine_itself(make_pool, monkeypatch, name, method):
    backend = make_pool().backend(name)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="division by zero"):
        patch.setattr(Scheduler, method, lambda *_: 1 / 0)
        list(backend.stream(question()))
    assert answer(backend)


def test_a_background_request_loads_a_model_that_is_on_disk(make_pool, hub):
    hub.add("acme/tiny", miniature("llava"))
    pool = make_pool()
    backend = pool.backend("acme/tiny")
    assert read_until(backend.stream(ahead()), Done).finish_reason == "stop"
    assert not pool.status("acme/tiny").downloaded
    assert reused(backend) == 0
    pool = make_pool()
    backend = pool.backend("acme/tiny")
    assert read_until(backend.stream(ahead()), Done).finish_reason == "stop"
    assert reused(backend) > 64


@pytest.mark.parametrize("settings", [{"engine": "reference"}, {"cache_mb": 0}])
def test_a_background_request_that_is_of_no_use_just_ends(make_pool, name, settings):
    pool = make_pool(**settings)
    assert read_until(pool.backend(name).stream(ahead()), Done).finish_reason == "stop"
    assert not pool.status(name).loaded
    assert reused(pool.backend(name)) == 0
    assert bool(reused(pool.backend(name))) == ("engine" in settings)


def test_background_requests_are_few_and_take_no_place_in_the_queue(make_pool, monkeypatch, name):
    monkeypatch.setattr(loading, "load_model", held := Gate(loading.load_model))
    backend = make_pool(limits=Limits(waiting_requests=1)).backend(name)
    early = [backend.stream(ahead()) for _ in range(MAX_BACKGROUND)]
    real = [backend.stream(question()) for _ in range(2)]
    early += [backend.stream(ahead()) for _ in range(2)]
    held.open()
    assert all(text_of(stream) for stream in real)
    reasons = [read_until(stream, Done).finish_reason for stream in early]
    assert reasons == ["cancelled"] * 2 + ["stop"] * MAX_BACKGROUND


def test_a_background_request_evicts_no_model(room_for):
    pool = room_for(1)
    answer(pool.backend("a"))
    assert read_until(pool.backend("b").stream(ahead()), Done).finish_reason == "stop"
    assert pool.status("a").loaded and not pool.status("b").loaded


def test_a_background_request_waits_for_another_models_answer(room_for):
    pool = room_for(2)
    busy = pool.backend("a").stream(ENDLESS)
    read_until(busy, Token)
    early = pool.backend("b").stream(ahead())
    assert all(isinstance(next(early), Status) for _ in range(2))
    assert not pool.status("b").loaded
    busy.cancel()
    assert read_until(early, Done).finish_reason == "stop"
    assert reused(pool.backend("b")) > 64


def test_a_model_with_a_half_read_picture_is_really_freed(room_for, monkeypatch):
    pool, models = room_for(1), []

    def mid_picture(self):
        models.append(weakref.ref(self._model))
        return bool(self._readings) and self._sequences[0].job.background

    held = Gate(Scheduler.step, mid_picture)
    monkeypatch.setattr(Scheduler, "step", lambda self: held(self))
    early = pool.backend("a").stream(ahead())
    held.wait()
    other = pool.backend("b").stream(question())
    read_until(other, "Waiting for another model")
    held.open()
    assert text_of(other) and read_until(early, Done)
    assert models[0]() is None and not pool.status("a").loaded
