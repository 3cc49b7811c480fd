import json
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.hosting import answer, copy_of, eventually, question, read_until, shard, text_of
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints.downloads import is_downloaded, pull
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError
from vlm_demo.core.events import Done

REPO = "acme/tiny"
ENTRY = ModelEntry(name="tiny", source=REPO)
WEIGHTS = "model.safetensors"


@pytest.fixture
def published(hub):
    hub.add(REPO, miniature("llava"))
    return hub


def refusal(entry):
    with pytest.raises(ModelError) as caught:
        pull(entry, lambda _: None)
    assert "\n" not in str(caught.value)
    assert not is_downloaded(entry)
    return caught.value


def named(source):
    return ModelEntry(name=str(source), source=str(source))


def downloaders():
    def is_one(child):
        with suppress(psutil.NoSuchProcess):  # it may end at any moment
            return "vlm_demo.backends.checkpoints.hub" in child.cmdline()

    return list(filter(is_one, psutil.Process().children()))


def test_pull_takes_only_what_is_needed_and_reports_progress(hub, capfd):
    source = miniature("llava")
    extras = ["onnx/decoder.onnx", "pytorch_model.bin", "optimizer.pt", "old/model.safetensors"]
    hub.add(REPO, source, **dict.fromkeys(extras, b"unwanted"))
    hub.lists_sizes = False
    capfd.readouterr()
    assert not is_downloaded(ENTRY)
    reports = []
    folder = pull(ENTRY, reports.append)
    assert sorted(hub.fetched()) == sorted(path.name for path in source.iterdir())
    assert (folder / WEIGHTS).read_bytes() == (source / WEIGHTS).read_bytes()
    size = f"{(source / WEIGHTS).stat().st_size / 1e6:.1f}"
    assert reports[0] == f"Downloading tiny: 0.0 of {size} MB"
    assert reports[-1] == f"Downloading tiny: {size} of {size} MB"
    assert is_downloaded(ENTRY)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_bin_weights_are_taken_when_there_are_no_safetensors(
    hub, quick_downloads, make_pool, tmp_path
):
    import torch
    from safetensors.torch import load_file

    folder = copy_of("llava", tmp_path / "old")
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    hub.add(REPO, folder, **{WEIGHTS: None})
    pool = make_pool()
    assert answer(pool.backend(REPO)) == answer(pool.backend(str(folder)))


def test_a_model_that_another_program_cached_starts_with_no_network_call(published, make_pool):
    for name in published.repos[REPO]:
        hf_hub_download(REPO, name)
    published.requests.clear()
    pool = make_pool()
    assert pool.status(REPO).downloaded
    assert answer(pool.backend(REPO))
    assert published.requests == []


def test_a_cache_that_holds_only_the_config_is_completed(published, make_pool):
    hf_hub_download(REPO, "config.json")
    backend = make_pool().backend(REPO)
    assert backend.prepare(question(colour="red")).prompt_tokens > 0
    assert WEIGHTS not in published.fetched()
    assert not is_downloaded(ENTRY)


@pytest.mark.slow
def test_a_damaged_shard_is_fetched_again_alone(hub, tmp_path):
    source = copy_of("llava", tmp_path / "sharded")
    _, second = shard(source)
    hub.add(REPO, source)
    for name in hub.repos[REPO]:
        folder = Path(hf_hub_download(REPO, name)).parent
    (folder / second).write_bytes((folder / second).read_bytes()[:-9])
    hub.requests.clear()
    assert not is_downloaded(ENTRY)
    pull(ENTRY, lambda _: None)
    assert hub.fetched() == [second]
    assert is_downloaded(ENTRY)


@pytest.mark.slow
def test_a_download_that_is_cut_off_says_so_and_works_next_time(published, make_pool):
    published.cut_off.add(WEIGHTS)
    backend = make_pool().backend(REPO)
    with pytest.raises(ModelError, match=r"cut off.*try again") as caught:
        answer(backend)
    assert not isinstance(caught.value, UnusableModelError)
    assert not is_downloaded(ENTRY)
    published.cut_off.clear()
    assert answer(backend)


@pytest.mark.slow
def test_cancelling_stops_a_stalled_download_and_leaves_nothing(published, make_pool):
    published.hold(WEIGHTS)
    stream = make_pool().backend(REPO).stream(question())
    read_until(stream, f"Downloading {REPO}: 0.0 of")
    assert published.halfway.wait(60)
    assert downloaders()
    stream.cancel()
    assert next(stream).finish_reason == "cancelled"
    eventually(lambda: not downloaders())
    eventually(lambda: not list(published.cache.rglob("*.incomplete")))


@pytest.mark.slow
def test_a_download_goes_on_for_whoever_else_is_waiting(published, make_pool):
    release = published.hold(WEIGHTS)
    backend = make_pool().backend(REPO)
    first, second = backend.stream(question()), backend.stream(question())
    assert published.halfway.wait(60)
    first.cancel()
    assert read_until(first, Done).finish_reason == "cancelled"
    read_until(second, "Downloading")
    release.set()
    assert text_of(second)
    assert published.fetched().count(WEIGHTS) == 1


@pytest.mark.slow
def test_closing_the_pool_ends_a_stalled_download(published, make_pool):
    published.hold(WEIGHTS)
    pool = make_pool()
    stream = pool.load(REPO)
    assert published.halfway.wait(60)
    pool.close()
    assert read_until(stream, Done).finish_reason == "cancelled"
    assert not downloaders()


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "llama"}, "text-only"), ({"model_type": "qwen"}, "first-generation")],
)
def test_an_unsupported_model_is_refused_on_its_config_alone(hub, config, message):
    hub.add(REPO, miniature("llava"), **{"config.json": json.dumps(config).encode()})
    error = refusal(ENTRY)
    assert isinstance(error, UnusableModelError) and message in str(error)
    assert hub.fetched() == ["config.json"]


def test_a_model_that_is_too_big_is_refused_before_its_weights(published, make_pool):
    small = ModelEntry(name="smaller", source="acme/smaller", billion_parameters=1e-6)
    pool = make_pool(small, memory_gb=0.0001)
    with pytest.raises(ModelError, match=r"too big.*VLM_DEMO_MEMORY_GB; try smaller"):
        answer(pool.backend(REPO))
    assert WEIGHTS not in published.fetched()
    assert pool.status(REPO).fits is False


def test_a_full_disk_is_noticed_before_the_download(published, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    assert "only 0.2 MB is free" in str(refusal(ENTRY))
    assert WEIGHTS not in published.fetched()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda hub, _: hub.gated.add(REPO), "is gated: accept its terms"),
        (lambda hub, _: setattr(hub, "status", 403), "refused by the Hub"),
        (lambda hub, _: setattr(hub, "status", 503), "HTTP 503"),
        (lambda hub, _: hub.go_down(), "check the network"),
        (lambda _, patch: patch.setattr(constants, "HF_HUB_OFFLINE", True), "HF_HUB_OFFLINE"),
    ],
    ids=["gated", "forbidden", "failing", "unreachable", "offline"],
)
def test_trouble_with_the_hub_is_not_blamed_on_the_input(published, monkeypatch, trouble, message):
    trouble(published, monkeypatch)
    error = refusal(ENTRY)
    assert message in str(error)
    assert not isinstance(error, UnusableModelError)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smolvlm-500", "Did you mean smolvlm-500m?"),
        ("qwen2vl-7b", "Did you mean qwen2-vl-7b"),
        ("Qwen/Qwen2-VL-2B-Instrct", "Did you mean qwen2-vl-2b"),
        ("acme/nothing", "neither a folder nor a model on the Hub"),
        ("acme/tiny.git", "does not exist"),
        ("xyzzy", "vlm-demo models"),
        ("", "not a catalog name"),
        ("two\nlines\0", "not a catalog name"),
        ("x" * 5000, "not a catalog name"),
        ("./no/such/folder", "does not exist"),
        ("~nobody-at-all/model", "does not exist"),
        ("https://hub.example/acme/tiny", "Hub id alone"),
        (__file__, "is a file"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_name_gets_a_suggestion(hub, name, message):
    error = refusal(named(name))
    assert isinstance(error, UnusableModelError) and message in str(error)


def test_a_bad_revision_is_named(published):
    assert "no such revision" in str(refusal(ENTRY.model_copy(update={"revision": "v9"})))


@pytest.mark.parametrize(("absent", "message"), [("config.json", "no config"), (WEIGHTS, "no wei")])
def test_a_repository_that_is_not_a_checkpoint_is_refused(hub, absent, message):
    hub.add(REPO, miniature("llava"), **{absent: None})
    assert message in str(refusal(ENTRY))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{broken", "not valid JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("model.safetensors.index.json", None, "has no weights"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "does not list"),
        ("model-00002-of-00002.safetensors", None, "00002.safetensors is missing"),
        ("model-00002-of-00002.safetensors", b"version 1\noid sha256:0", "cut short or damaged"),
    ],
)
def test_a_faulty_folder_is_refused_with_the_fault(hub, tmp_path, file, content, message):
    folder = copy_of("llava", tmp_path / "model")
    shard(folder)
    assert is_downloaded(named(folder))
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(content)
    error = refusal(named(folder))
    assert isinstance(error, UnusableModelError) and message in str(error)


def test_a_trainers_output_folder_points_to_the_checkpoint_inside(hub, tmp_path):
    inner = copy_of("llava", tmp_path / "run" / "checkpoint-500")
    assert f"did you mean {inner}?" in str(refusal(named(inner.parent)))
