"""The model picker and its card, with miniature models on a stand-in for the Hub."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import gradio as gr
import pytest
from gradio.context import LocalContext
from playwright.sync_api import expect

from tests.support.hosting import answer, copy_of, question, read_until, text_of
from tests.support.hub import mock_hub
from tests.support.miniatures import miniature
from tests.support.original_llava import save_original
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.ui.tabs.reason import ReasonTab
from vlm_demo.ui.widgets.model_picker import ModelPicker

REPO, WEIGHTS = "acme/tiny", "model.safetensors"
LOCAL = {"host": "127.0.0.1:7860", "origin": "http://localhost:7860"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "hub-cache") as hub:
        hub.add(REPO, miniature("llava"))
        yield hub


@pytest.fixture
def serving(hub, tmp_path):
    with ExitStack() as stack:

        def serve(**settings):
            settings = load_settings(
                data_dir=tmp_path, device="cpu", engine="reference", **settings
            )
            return stack.enter_context(Runtime(settings, keep_copies=True))

        yield serve


def picker_of(runtime, **options):
    with gr.Blocks(analytics_enabled=False):
        return ModelPicker(runtime, "model", **options)


def sent(picker, value, headers=LOCAL):
    """What the server makes of a value from a browser."""
    token = LocalContext.request.set(SimpleNamespace(headers=headers))
    try:
        return picker.read({picker.dropdown: picker.dropdown.preprocess(value)})
    finally:
        LocalContext.request.reset(token)


def config_with(**changes):
    config = json.loads((miniature("llava") / "config.json").read_text())
    return {"config.json": json.dumps(config | changes).encode()}


def test_each_entry_tells_its_size_and_fit_with_no_network_call(serving, hub):
    runtime = serving(memory_gb=0.1)
    labels = [label for label, _ in picker_of(runtime).choices()]
    assert labels[0] == "qwen2-vl-2b · too big · 4.4 GB download"
    assert not any("docling" in label for label in labels)
    assert "granite-docling-258m" in dict(picker_of(runtime, transcribes=True).choices()).values()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("settings", "headers", "allowed"),
    [
        ({}, LOCAL, True),
        ({"host": "0.0.0.0"}, LOCAL, False),
        ({"root_path": "/demo"}, LOCAL, False),
        ({}, LOCAL | {"x-forwarded-for": "192.0.2.1"}, False),
        ({}, LOCAL | {"origin": "https://localhost.example"}, False),
        ({"any_model": False}, LOCAL, False),
        ({"any_model": True, "host": "0.0.0.0"}, {"x-forwarded-for": "192.0.2.1"}, True),
        ({"any_model": True, "model": "smolvlm-500m"}, LOCAL, False),
    ],
)
def test_the_server_takes_a_typed_name_only_where_its_host_allows(
    serving, settings, headers, allowed
):
    picker = picker_of(serving(**settings))
    assert sent(picker, "smolvlm-500m", headers) == "smolvlm-500m"
    if allowed:
        assert sent(picker, REPO, headers) == REPO
    else:
        with pytest.raises((InputError, gr.Error), match="list"):
            sent(picker, REPO, headers)


def test_a_space_takes_no_typed_name(monkeypatch):
    monkeypatch.setenv("SPACE_ID", "acme/demo")
    assert not load_settings().takes_typed_models


def test_an_address_or_an_edited_label_stands_for_its_hub_id(serving):
    picker = picker_of(serving())
    for typed in (f" {REPO} ", f"https://huggingface.co/{REPO}/tree/main", f"{REPO} · 1 GB · fits"):
        assert sent(picker, typed) == REPO


def test_a_typed_name_never_leads_to_a_folder(serving, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private = str(copy_of("llava", tmp_path / "runs" / "private"))
    lora = tmp_path / "runs" / "lora"
    lora.mkdir()
    (lora / "adapter_model.bin").write_text("weights")
    described = {"peft_type": "LORA", "base_model_name_or_path": "runs/private"}
    (lora / "adapter_config.json").write_text(json.dumps(described))
    hub.add("acme/lora", lora)
    bare = {"tokenizer.json": None, **config_with(_name_or_path=private)}
    hub.add("acme/bare", miniature("llava"), **bare)
    hub.add("acme/original", save_original(tmp_path / "original").folder)  # its tower is here
    pool = serving().pool
    for name, cause in {
        private: "not a Hub id",
        "runs/private": "not a model on the Hub",
        "runs/lora (base)": "not a Hub id",
        "acme/lora": "runs/private is not a model on the Hub",
        "acme/bare": "has no tokenizer",
        "acme/original": "needs the vision tower",
    }.items():
        with pytest.raises(ModelError, match=cause):
            pool.backend(name)
        assert not pool.status(name).downloaded


def test_a_typed_model_never_runs_its_own_code(serving, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "own"))
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()".encode()
    own = config_with(auto_map={"AutoConfig": "own.Config"}) | {"own.py": code}
    hub.add(REPO, miniature("llava"), **own)
    assert serving(trust_remote_code=True).pool.backend(REPO)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ModelError):  # the operator's own choice runs it, and finds no class there
        serving(trust_remote_code=True, model=REPO).pool.backend(REPO)
    assert (tmp_path / "ran").exists()


def test_the_loaded_model_serves_while_others_are_refused_or_download(
    serving, hub, tmp_path, monkeypatch
):
    catalog = tmp_path / "models.toml"
    catalog.write_text(f"[models.ours]\nsource = '{miniature('llava')}'")
    room_for_one = 1.5 * serving(catalog=catalog, cache_mb=0).pool.status("ours").memory_gb
    runtime = serving(catalog=catalog, memory_gb=room_for_one)
    pool, expected = runtime.pool, answer(runtime.pool.backend("ours"))
    hub.gated.add("acme/gated")
    hub.add("acme/gated", miniature("llava"))
    hub.add("acme/text", miniature("llava"), **{"config.json": b'{"model_type": "llama"}'})
    hub.add("acme/huge", miniature("llava"), **{WEIGHTS: bytes(20_000_000)})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    for name, cause in {
        "acme/gated": "is gated",
        "acme/missing": "not a model on the Hub",
        "acme/text": "text-only",
        "acme/huge": "too big",
        REPO: "disk space",
    }.items():
        with pytest.raises(ModelError, match=cause):
            pool.local.check(name)
        with pytest.raises(ModelError, match=cause):
            answer(pool.backend(name))
        assert pool.status("ours").loaded
    assert WEIGHTS not in hub.fetched()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    release = hub.hold(WEIGHTS)
    waiting = pool.backend(REPO).stream(question())
    read_until(waiting, f"Downloading {REPO}")
    assert pool.status("ours").loaded and answer(pool.backend("ours")) == expected
    assert REPO not in runtime.offered_models
    release.set()
    assert text_of(waiting) == expected
    assert REPO in runtime.offered_models and REPO not in runtime.served_models


def test_saved_work_reopens_with_its_typed_model_where_that_is_allowed(start, backends):
    first = start(model=())
    [(picker, _)] = first.tab.sides
    first.values[picker.dropdown] = REPO
    list(first.ask("Hello?"))
    assert [reply.model for reply in first.replies()] == [REPO]
    assert REPO in start(model=()).open().values()
    assert f"{REPO} is no longer offered" in str(list(start().open().values()))


def test_the_summariser_may_be_typed_too_and_comes_back_with_saved_work(start, backends):
    first = start(ReasonTab, model=())
    summariser = first.tab.summariser
    assert sent(summariser, "") == sent(summariser, "Same as the reasoner") == ""
    first.values[summariser.dropdown] = f"https://huggingface.co/{REPO}"
    list(first.ask("Hello?"))
    assert first.session.conversation.leaf.run.summary.model == REPO
    assert len(backends[REPO].requests) == 1
    assert REPO in start(ReasonTab, model=()).open().values()
    closed = start(ReasonTab)
    assert closed.open()[closed.tab.summariser.dropdown] == ""
    with pytest.raises((InputError, gr.Error), match="list"):
        sent(closed.tab.summariser, REPO)


@pytest.mark.browser
def test_a_typed_model_is_checked_downloaded_and_kept(page_server, visit, hub, tmp_path):
    hub.add("acme/gated", miniature("llava"))
    hub.gated.add("acme/gated")
    hub.add("acme/damaged", miniature("llava"), **{WEIGHTS: None, "pytorch_model.bin": b"damaged"})
    release = hub.hold(WEIGHTS)
    with page_server(tabs="chat,batch", device="cpu", engine="reference", max_tokens=4) as url:
        user = visit(url)
        field = user.page.locator("#chat-model input")
        card = user.page.locator(".model-card:visible").first

        def type_in(name):
            user.wait_until_idle()
            field.click()
            user.wait_until(lambda: field.evaluate("f => f.selectionEnd > f.selectionStart"))
            field.press_sequentially(name)
            field.press("Enter")

        type_in("acme/gated")
        expect(card).to_contain_text("acme/gated is gated: accept its terms")
        type_in("acme/damaged")
        expect(card).to_contain_text("MB download")
        user.ask("Hello?")
        expect(card).to_contain_text("Did not load")

        type_in(REPO)
        expect(card).to_contain_text("Downloads at its first use")
        user.page.reload()
        expect(field).to_have_value(REPO)
        expect(card).to_contain_text("Downloads at its first use")
        user.wait_until_idle()
        user.ask("Hello?")
        expect(user.log).to_contain_text(f"Downloading {REPO}: 0.")
        user.input.get_by_role("button", name="Stop").click()
        expect(user.log).not_to_contain_text("Downloading")
        release.set()
        user.wait_until_idle()
        user.ask("And now?")
        expect(card).to_contain_text("Loaded on CPU")
        user.open_tab("batch")
        user.wait_until_idle()
        user.choose("batch-model", f"{REPO} · ")
        expect(card).to_contain_text("MB on disk")
        user.page.goto("about:blank")
