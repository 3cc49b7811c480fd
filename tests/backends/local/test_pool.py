import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from tests.support.hosting import (
    Gate,
    answer,
    copy_of,
    edit_json,
    eventually,
    question,
    read_until,
    text_of,
)
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.hardware import GB, Gpu, Hardware
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import InputError, ModelError, UnusableModelError
from vlm_demo.core.events import Done, Status


@pytest.fixture
def pool_for(make_pool, tmp_path):
    """A pool of models a, b and c, with memory for so many of them at once."""
    entries = [ModelEntry(name=n, source=str(copy_of("llava", tmp_path / n))) for n in "abc"]

    def make(count, **settings):
        each = make_pool(*entries, **settings).status("a").memory_gb
        return make_pool(*entries, memory_gb=each * (count + 0.1), **settings)

    return make


@pytest.fixture
def loads(monkeypatch):
    """For each load, the model's name and those whose weights were then still in memory."""
    history, weights, load = [], [], loading.load_model

    def record(folder, plan, progress):
        if plan.placement.device == "meta":
            return load(folder, plan, progress)
        history.append(
            (folder.name, sorted(name for name, tensor in weights if tensor() is not None))
        )
        loaded = load(folder, plan, progress)
        weights.append((folder.name, weakref.ref(loaded.model.get_input_embeddings().weight)))
        return loaded

    monkeypatch.setattr(loading, "load_model", record)
    return history


@pytest.fixture
def slow_question(monkeypatch):
    """Holds the answer to the question "slow" until it is opened."""
    held = Gate(Scheduler.step, lambda self: any("slow" in s.job.prompt.text for s in self._active))
    monkeypatch.setattr(Scheduler, "step", lambda self: held(self))
    yield held
    held.open()


def pretend(monkeypatch, device, *gigabytes):
    sizes = [int(size * GB) for size in gigabytes]
    gpus = tuple(Gpu(i, "Card", size, (8, 6)) for i, size in enumerate(sizes) if device == "cuda")
    capacity = {f"cuda:{gpu.index}": gpu.total_bytes for gpu in gpus} or {device: sizes[0]}
    monkeypatch.setattr(devices, "detect_hardware", lambda _: Hardware(device, True, gpus))
    monkeypatch.setattr(devices, "measure_capacity", lambda _: capacity)


@pytest.mark.parametrize(
    ("machine", "default"),
    [
        (("cuda", 80), "qwen2-vl-7b"),
        (("cuda", 23), "qwen2-vl-7b"),
        (("cuda", 15.5, 15.5), "qwen2-vl-7b"),
        (("cuda", 17), "qwen2-vl-2b"),  # the larger one's weights fit, but not its pages
        (("cuda", 8), "qwen2-vl-2b"),
        (("cuda", 4), "smolvlm-500m"),
        (("mps", 96), "smolvlm-500m"),
        (("cpu", 512), "smolvlm-500m"),
    ],
)
def test_the_default_model_suits_the_hardware(make_pool, monkeypatch, machine, default):
    pretend(monkeypatch, *machine)
    assert make_pool().default_model() == default
    assert make_pool(model=("mine", "other")).default_model() == "mine"


def test_status_tells_what_fits_before_anything_is_downloaded(make_pool, monkeypatch, hub):
    pretend(monkeypatch, "cuda", 10, 10)
    pool = make_pool()
    small, spread, big = map(pool.status, ("qwen2-vl-2b", "qwen2.5-vl-3b", "qwen2-vl-7b"))
    assert (small.fits, small.device, small.dtype) == (True, "cuda:0", "bfloat16")
    assert (small.downloaded, small.loaded) == (False, False)
    assert big.fits is False and big.memory_gb > big.entry.download_gb
    assert spread.fits
    assert make_pool(dtype="float32").status("qwen2-vl-2b").device == "cuda:0, cuda:1"
    assert hub.requests == []


def test_status_of_a_bad_name_is_unknown_and_not_an_error(make_pool, hub, tmp_path):
    (tmp_path / "config.json").write_text("{")
    (tmp_path / "model.safetensors").write_text("damaged")
    pool = make_pool()
    for name in ("", "nothing", "acme/nothing", "a b/c", "\0", "x" * 5000, str(tmp_path)):
        status = pool.status(name)
        assert (status.downloaded, status.fits, status.memory_gb) == (False, None, None)
    assert hub.requests == []


@pytest.mark.parametrize(("device", "detail"), [("cpu", "medium"), ("cuda", "high")])
def test_detail_and_frames_suit_the_hardware(make_pool, monkeypatch, device, detail):
    pretend(monkeypatch, device, 24)
    spec = make_pool().backend(str(miniature("qwen2_vl"))).spec
    assert spec.default_detail == detail
    assert (spec.max_frames <= 8) == (device == "cpu")


def test_an_unavailable_device_is_an_error(make_pool):
    with pytest.raises(InputError, match="cuda:99 is not available"):
        make_pool(device="cuda:99").backend(str(miniature("llava")))


def test_a_backend_holds_no_weights_until_it_is_loaded(pool_for, loads):
    pool = pool_for(1, dtype="float32")
    assert pool.backend("a") is pool.backend("a")
    assert pool.backend("a").prepare(question()).prompt_tokens > 0
    assert loads == [] and not pool.status("a").loaded
    *progress, done = pool.load("a")
    assert progress and all(isinstance(event, Status) for event in progress)
    assert done.finish_reason == "stop"
    status = pool.status("a")
    assert (status.loaded, status.downloaded, status.fits) == (True, True, True)
    assert (status.device, status.dtype, status.attention) == ("cpu", "float32", "sdpa")


def test_two_names_for_one_checkpoint_share_its_weights(pool_for, loads, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    pool, other = pool_for(3), str(tmp_path / "link")
    assert answer(pool.backend("a")) == answer(pool.backend(other))
    assert pool.backend(other).spec.name == other
    assert loads == [("a", [])]


def test_a_model_that_failed_to_open_is_tried_again(make_pool, hub):
    pool = make_pool()
    with pytest.raises(UnusableModelError):
        pool.backend("acme/tiny")
    assert pool.status("acme/tiny").failed
    hub.add("acme/tiny", miniature("llava"))
    assert pool.backend("acme/tiny").spec.name == "acme/tiny"
    assert not pool.status("acme/tiny").failed


def test_status_tells_of_a_failed_load_until_one_succeeds(pool_for, monkeypatch):
    def failure(*_):
        raise torch.OutOfMemoryError

    pool = pool_for(2)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="out of memory"):
        patch.setattr(loading, "load_model", failure)
        answer(pool.backend("a"))
    assert [pool.status(name).failed for name in "ab"] == [True, False]
    assert answer(pool.backend("a"))
    assert not pool.status("a").failed


def test_a_slow_fetch_holds_up_no_other_model(pool_for, hub):
    hub.add("acme/tiny", miniature("llava"))
    release, pool = hub.hold("tokenizer.json"), pool_for(3)
    with ThreadPoolExecutor(2) as threads:
        slow = [threads.submit(pool.backend, "acme/tiny") for _ in range(2)]
        assert hub.halfway.wait(60)
        assert answer(pool.backend("a"))
        assert not pool.status("acme/tiny").downloaded
        release.set()
    assert slow[0].result() is slow[1].result()


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_weights_are_gone_before_the_next_model_loads(pool_for, loads, engine):
    pool = pool_for(1, engine=engine)
    streams = []  # neither a finished stream nor a backend may keep weights alive
    for name in "aba":
        streams.append(pool.backend(name).stream(question(colour="red")))
        assert text_of(streams[-1])
    assert loads == [("a", []), ("b", []), ("a", [])]
    assert pool.status("b").fits and not pool.status("b").loaded


def test_no_model_is_freed_for_one_whose_weights_are_faulty(pool_for, loads, tmp_path):
    edit_json(tmp_path / "b" / "config.json", vision_feature_layer=[0, 1])
    pool = pool_for(1)
    answer(pool.backend("a"))
    with pytest.raises(UnusableModelError, match="not of the shape"):
        answer(pool.backend("b"))
    assert pool.status("a").loaded and loads == [("a", [])]


def test_the_least_recently_used_model_is_freed(pool_for, loads):
    pool = pool_for(2)
    for name in "abac":
        answer(pool.backend(name))
    assert loads == [("a", []), ("b", ["a"]), ("c", ["a"])]


def test_an_idle_model_is_freed_rather_than_a_busy_one(pool_for, loads, slow_question):
    pool = pool_for(2)
    busy = pool.backend("a").stream(question("slow"))
    slow_question.wait()
    answer(pool.backend("b"))
    answer(pool.backend("c"))
    assert loads[-1] == ("c", ["a"])
    slow_question.open()
    assert text_of(busy)


def test_a_model_waits_its_turn_for_memory_that_is_in_use(pool_for, loads, slow_question):
    pool = pool_for(1)
    a, b = pool.backend("a"), pool.backend("b")
    earlier = [a.stream(question("slow")), a.stream(question())]
    slow_question.wait()
    waiting = b.stream(question())
    read_until(waiting, "Waiting for another model to free memory")
    later = a.stream(question())
    slow_question.open()
    assert all(text_of(stream) for stream in (later, waiting, *earlier))
    assert loads == [("a", []), ("b", []), ("a", [])]


def test_giving_up_the_wait_for_memory_spares_the_busy_model(pool_for, loads, slow_question):
    pool = pool_for(1)
    busy = pool.backend("a").stream(question("slow"))
    slow_question.wait()
    waiting = pool.backend("b").stream(question())
    read_until(waiting, "Waiting for another model")
    waiting.cancel()
    assert next(waiting).finish_reason == "cancelled"
    eventually(lambda: not pool._memory._line)
    slow_question.open()
    assert text_of(busy) and answer(pool.backend("a"))
    assert loads == [("a", [])]


@pytest.mark.slow
def test_many_users_switching_and_cancelling_never_overfill_memory(pool_for, loads):
    pool = pool_for(2)
    expected = answer(pool.backend("a"))

    def user(seed):
        chance = random.Random(seed)
        for _ in range(10):
            stream = pool.backend(chance.choice("abc")).stream(question())
            if chance.random() < 0.3:
                next(stream)
                stream.cancel()
                assert read_until(stream, Done).finish_reason == "cancelled"
            else:
                assert text_of(stream) == expected

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(user, range(6)))
    assert len(loads) > 3
    assert all(len(others) <= 1 for _, others in loads)


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_each_switch(pool_for):
    pool, used = pool_for(1, device="cuda:0"), []
    for name in "ababab":
        answer(pool.backend(name), question(colour="red"))
        assert pool.status(name).device == "cuda:0"
        used.append(torch.cuda.memory_allocated(0))
    assert used[-1] <= used[1]


def test_only_the_first_opening_freezes_objects_as_weights_may_then_load(pool_for, monkeypatch):
    pool, freezes = pool_for(2), []
    monkeypatch.setattr(
        "vlm_demo.backends.local.pool.lasting", lambda: nullcontext(freezes.append(1))
    )

    def overtaken(*arguments):
        del pool._worker
        pool.backend("b")
        return pool._worker(*arguments)

    pool._worker = overtaken
    pool.backend("a")
    assert freezes == [1]
