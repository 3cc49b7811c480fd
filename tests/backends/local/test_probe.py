"""The fast engine serves only once it has proved itself, and the verdict is remembered."""

import json
import queue
import shutil
import threading
from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors import SafetensorError

from tests.support import cuda_graphs, faults
from tests.support.engine import assert_same
from tests.support.generation import Answer, picture, request, run, user
from tests.support.hosting import copy_of, edit_json
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import loading
from vlm_demo.backends.local import probe
from vlm_demo.backends.local.comparison import Yardstick
from vlm_demo.backends.local.engine.scheduler import Scheduler
from vlm_demo.backends.local.load_planning import LoadPlanner
from vlm_demo.backends.local.machine import devices
from vlm_demo.backends.local.machine.placement import Placement
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.progress import Abandoned
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import Settings

ASKED = request(user(picture(), "What is this?"), top_logprobs=2)


@pytest.fixture
def load(make_pool, tmp_path):
    """Gives the status and the backend. Verdicts are remembered for this test alone."""

    def loaded(model="llava", **settings):
        name = str(miniature(model) if isinstance(model, str) else model)
        usual = {"dtype": "float32", "data_dir": tmp_path / "data", "probe": True}
        pool = make_pool(**usual | settings)
        list(pool.load(name))
        return pool.status(name), pool.backend(name)

    return loaded


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
    return calls


@pytest.fixture
def probes(monkeypatch):
    return count_calls(monkeypatch, Yardstick, "measure")


@pytest.fixture
def graphs(monkeypatch):
    """The CPU is given memory for graphs, as only a CUDA GPU would be."""
    options = LoadPlanner.options

    def with_batch(*args):
        return [Placement(o.weights, o.working, o.cache, 10**7) for o in options(*args)]

    monkeypatch.setattr(LoadPlanner, "options", with_batch)
    return cuda_graphs.imitate(monkeypatch)


def with_text_config(folder, **changes):
    config = copy_of("llava", folder) / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | changes)
    return folder


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen3_vl", "llava_next", "smolvlm"])
def test_a_sound_engine_passes_in_bfloat16(load, architecture):
    status, _ = load(architecture, dtype="bfloat16")
    assert status.engine == "fast", status.notes


@pytest.mark.parametrize(
    ("architecture", "engine"),
    [
        *[(name, "fast") for name in ("internvl", "mistral3", "llava_next_video")],
        *[(name, "reference") for name in ("granite4_vision", "qwen3_vl_moe", "mllama")],
    ],
)
def test_a_generic_model_answers_the_same_on_whichever_engine_it_gets(load, architecture, engine):
    status, backend = load(architecture)
    assert (status.engine, len(status.notes)) == (engine, engine == "reference"), status.notes
    assert_same(Answer(list(backend.stream(ASKED))), run(architecture, ASKED))


def test_a_short_context_is_no_obstacle(load):
    assert load(limits=Limits(context_tokens=128))[0].engine == "fast"


def test_the_probe_leaves_nothing_in_the_caches(load):
    answer = Answer(list(load()[1].stream(ASKED)))
    assert_same(answer, run("llava", ASKED))
    assert answer.done.usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("plant", "case"),
    [
        (faults.late_positions, "a picture:"),
        (faults.positions_of_plain_text, "a picture:"),
        (faults.picture_left_out, "a picture:"),
        (faults.prompt_sees_ahead, "a picture:"),
        (faults.answers_see_each_other, "a text"),
        (faults.cache_loses_its_keys, ""),
    ],
)
def test_a_planted_fault_fails_it_in_bfloat16(load, monkeypatch, plant, case):
    plant(monkeypatch.setattr)
    status, _ = load("qwen2_vl", dtype="bfloat16")
    assert status.engine == "reference"
    assert f"the fast one failed its probe ({case}" in status.notes[-1]


def test_it_covers_the_graphs(load, graphs):
    assert load(dtype="bfloat16")[0].engine == "fast"
    assert len(graphs) > 1 and all(graph.replays for graph in graphs)


@pytest.mark.parametrize("plant", [faults.padding_shows, faults.rows_are_never_refreshed])
def test_a_fault_in_the_graphs_fails_it(load, graphs, monkeypatch, plant):
    plant(monkeypatch.setattr)
    assert load(dtype="bfloat16")[0].engine == "reference"


def test_after_a_failure_the_reference_has_whole_weights_and_next_time_loads_once(
    load, monkeypatch, probes
):
    faults.late_positions(monkeypatch.setattr)
    loads = count_calls(monkeypatch, loading, "load_model")
    for _ in range(2):
        status, backend = load(engine="fast")
        assert status.engine == "reference" and "tolerance 0.001" in status.notes[-1]
        assert_same(Answer(list(backend.stream(ASKED))), run("llava", ASKED))
    assert (len(probes), len(loads)) == (1, 3)
    assert load(probe=False)[0].engine == "fast"


def test_int8_on_a_cpu_has_no_engine_to_fall_back_to(load, monkeypatch):
    monkeypatch.setattr(Scheduler, "step", lambda _: 1 / 0)
    with pytest.raises(InputError, match=r"cannot use --quantize int8.*failed its probe"):
        load(quantize="int8")


@pytest.mark.parametrize("architecture", ["qwen2_vl", "llava", "smolvlm", "internvl"])
def test_a_cpu_runs_in_8_bits_unless_told_otherwise(load, monkeypatch, architecture):
    status, _ = load(architecture, dtype="auto")
    assert (status.engine, status.quantize, status.notes) == ("fast", "int8", ())
    loads = count_calls(monkeypatch, loading, "load_model")
    assert (load(architecture, dtype="auto")[0].quantize, len(loads)) == ("int8", 1)
    for choice in ({"dtype": "float32"}, {"dtype": "auto", "quantize": "none"}):
        assert load(architecture, probe=False, **choice)[0].quantize == "none"


def test_8_bits_that_fail_it_give_way_to_the_unrounded_engine(load, monkeypatch, tmp_path):
    faults.rounding_loses_a_sign(monkeypatch.setattr)
    for _ in range(2):
        status, backend = load(dtype="auto")
        assert (status.engine, status.quantize) == ("fast", "none")
        assert "the 8-bit engine failed its probe" in status.notes[-1]
        assert Answer(list(backend.stream(ASKED))).ids[0] == run("llava", ASKED).ids[0]
    assert not list((tmp_path / "data" / "converted").glob("*/*"))


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("compiled._session", RuntimeError("Failed to allocate memory for requested buffer")),
        ("tower.save_file", SafetensorError("I/O error: No space left on device")),
    ],
)
def test_8_bits_give_way_only_while_the_machine_is_short(load, monkeypatch, step, error):
    monkeypatch.setattr(devices, "_cpu_bfloat16", lambda: False)
    if step == "tower.save_file" and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("this CPU's tower is not rounded")
    for probed in (False, True):
        with mock.patch(f"vlm_demo.backends.local.engine.{step}", side_effect=error):
            status, _ = load(dtype="auto", probe=probed)
        assert (status.engine, status.quantize) == ("fast", "none")
        assert str(error) in status.notes[-1]
    assert load(dtype="auto")[0].quantize == "int8"


def test_the_wider_tolerance_of_8_bits_hides_no_wrong_layer(load, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_cpu_bfloat16", lambda: False)
    folder = with_text_config(tmp_path / "model", **GRANITE, residual_multiplier=0.99)
    assert load(folder, dtype="auto")[0].engine == "reference"


def test_a_verdict_holds_until_something_changes(load, monkeypatch, probes, tmp_path):
    folder = copy_of("llava", tmp_path / "model")

    def is_probed(**settings):
        probes.clear()
        assert load(folder, **settings)[0].engine == "fast"
        return bool(probes)

    assert is_probed() and not is_probed(cache_mb=0)
    assert is_probed(dtype="bfloat16") and is_probed(quantize="int8")
    shutil.copy(miniature("llava") / "model.safetensors", folder)
    assert is_probed()
    monkeypatch.setattr(probe.transformers, "__version__", "99")
    assert is_probed()
    (newer := tmp_path / "onnxruntime-99.dist-info").mkdir()
    (newer / "METADATA").write_text("Name: onnxruntime\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_probed()
    monkeypatch.setattr(probe, "_own_version", lambda: b"edited")
    assert is_probed() and not is_probed()


@pytest.mark.parametrize("damage", [b'{"fau\xff', b'{"fault": 1}'])
def test_a_damaged_record_is_probed_again(load, probes, tmp_path, damage):
    load()
    [record] = (tmp_path / "data" / "probes").iterdir()
    record.write_bytes(damage)
    assert [load()[0].engine for _ in range(2)] == ["fast"] * 2 and len(probes) == 2


def test_a_data_folder_that_cannot_be_written_is_no_obstacle(load, tmp_path):
    (tmp_path / "data").write_text("a file")
    assert load()[0].engine == "fast"
    for probed in (True, False):
        status, _ = load(dtype="auto", probe=probed)
        assert (status.engine, status.quantize, len(status.notes)) == ("fast", "none", 1)


def test_zerogpu_has_no_device_to_probe_on(load, monkeypatch, probes):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    status, _ = load()
    assert (status.engine, probes) == ("reference", []) and "ZeroGPU" in status.notes[0]


def test_running_out_of_memory_is_not_remembered(load, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr("vlm_demo.backends.local.engine.decoder.EagerDecoder.forward", exhaust)
        status, _ = load()
    assert status.engine == "reference" and "out of memory" in status.notes[-1]
    assert load()[0].engine == "fast"


def test_an_engine_that_crashes_is_remembered(load, monkeypatch, probes):
    monkeypatch.setattr(Scheduler, "step", lambda _: 1 / 0)
    assert [load()[0].engine for _ in range(2)] == ["reference"] * 2 and len(probes) == 1


def test_stop_ends_it_between_two_layers_and_leaves_no_verdict(make_pool, monkeypatch, tmp_path):
    reached, stopped, ends = threading.Event(), threading.Event(), queue.Queue()
    measure = Yardstick.measure

    def held(*arguments):
        reached.set()
        stopped.wait(60)
        try:
            ends.put(measure(*arguments))
        except Abandoned as error:
            ends.put(error)
            raise

    monkeypatch.setattr(Yardstick, "measure", held)
    pool = make_pool(data_dir=tmp_path, probe=True)
    stream = pool.backend(str(miniature("llava"))).stream(ASKED)
    assert reached.wait(60) and next(stream).text.startswith("Checking the fast engine")
    stream.cancel()
    assert list(stream)[-1].finish_reason == "cancelled"
    stopped.set()
    assert isinstance(ends.get(timeout=60), Abandoned) and not (tmp_path / "probes").exists()


GRANITE = {"model_type": "granite", "attention_multiplier": 0.25}  # which makes it a Llama


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (GRANITE, None),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, None),
        (GRANITE | {"residual_multiplier": 0.9}, "failed its probe (a picture: spread"),
        ({"model_type": "gemma", "head_dim": 16}, "failed its probe"),
    ],
)
def test_any_decoder_that_proves_itself_gets_the_fast_engine(load, tmp_path, changes, reason):
    status, _ = load(with_text_config(tmp_path / "model", **changes))
    assert status.engine == ("reference" if reason else "fast")
    assert reason in status.notes[0] if reason else not status.notes


LONG = {"factor": 2.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
LONG_ROTARY = LONG | {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}
SCALED_QUERIES = LONG | {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}


@pytest.mark.parametrize(
    ("changes", "obstacle", "reuses"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, "window of 4,096 tokens", True),
        ({"rope_parameters": LONG_ROTARY}, "the prompt's length", False),
        ({"rope_parameters": SCALED_QUERIES}, "the prompt's length", True),
    ],
)
def test_what_only_a_long_prompt_shows_is_known_from_the_config(
    load, make_pool, tmp_path, probes, changes, obstacle, reuses
):
    folder = with_text_config(tmp_path / "model", **changes)
    status, backend = load(folder)
    assert backend.spec.engine == status.engine == "reference" and obstacle in status.notes[0]
    _, again = (Answer(list(backend.stream(ASKED))) for _ in range(2))
    assert (again.done.usage.cached_tokens > 0, len(status.notes)) == (reuses, 2 - reuses)
    assert not probes
    with pytest.raises(InputError, match=f"cannot use --quantize int8.*{obstacle}"):
        make_pool(quantize="int8").backend(str(folder))
    (pool := make_pool(dtype="auto")).backend(str(folder))
    assert pool.status(str(folder)).quantize == "none"


@pytest.mark.parametrize("obstacle", ["Adapted layers", "several devices"])
def test_a_model_that_no_engine_can_be_built_from_is_loaded_once(load, monkeypatch, obstacle):
    class Adapted(torch.nn.Linear):
        pass

    loads, load_model = [], loading.load_model

    def load_oddly(*args):
        loads.append(loaded := load_model(*args))
        if obstacle == "Adapted layers":
            loaded.model.get_decoder().layers[1].mlp.up_proj = Adapted(64, 128)
        else:
            loaded.model.lm_head.to("meta")
        return loaded

    monkeypatch.setattr(loading, "load_model", load_oddly)
    assert obstacle in load()[0].notes[0] and len(loads) == 1


@pytest.mark.real
def test_real_weights_pass_in_bfloat16():
    settings = Settings(device="cpu", dtype="bfloat16")
    with closing(ModelPool(Catalog.load(), settings)) as pool:
        list(pool.load("smolvlm-256m"))
        assert pool.status("smolvlm-256m").engine == "fast"
