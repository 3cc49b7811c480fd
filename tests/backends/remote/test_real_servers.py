"""Against `transformers serve` and our own API, each running a miniature on loopback."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.backends import test_contract as contract
from tests.support.api import api_server
from tests.support.fake_server import delta, scored
from tests.support.generation import clip, noise, request, user
from tests.support.hosting import answer, question, read_until, text_of
from tests.support.miniatures import miniature
from tests.support.server import fetch, free_port
from vlm_demo.backends.router import ModelRouter
from vlm_demo.cli.main import main
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.events import Done, Text
from vlm_demo.core.settings import Settings

pytestmark = pytest.mark.slow

KEY = "a-key-for-tests"
ON_CPU = ("--device", "cpu", "--dtype", "float32")
SCHEMA = json.dumps({"enum": [{"open": True}, {"open": False}]})


@pytest.fixture(scope="module")
def model():
    return str(miniature("qwen2_vl"))


@pytest.fixture(scope="module")
def transformers_url(model, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("serve") / "server.log"
    url, program = f"http://127.0.0.1:{port}", Path(sys.executable).with_name("transformers")
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), *ON_CPU]
    with log.open("w") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)

    def is_up():
        assert process.poll() is None, log.read_text()
        with suppress(OSError):
            return fetch(f"{url}/health")

    try:
        while not is_up():
            psutil.wait_procs([process], timeout=0.2)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:  # the model has its own
                each.kill()
        process.wait()


@pytest.fixture(scope="module")
def own_url(model, tmp_path_factory):
    settings = {"model": (model,), "api_key": KEY, "device": "cpu", "dtype": "float32"}
    with api_server(tmp_path_factory.mktemp("own"), page=True, **settings) as api:
        yield f"http://127.0.0.1:{api.port}"


@pytest.fixture(scope="module")
def local(model):
    with closing(ModelRouter(Catalog.load(), Settings(device="cpu", dtype="float32"))) as pool:
        yield pool.backend(model)


@pytest.fixture
def remote(request, model, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", KEY)

    def at(url):
        pool = ModelRouter(Catalog.load(), Settings(server=url, limits=contract.LIMITS))
        request.addfinalizer(pool.close)
        assert pool.default_model() == model
        return pool.backend(model)

    return at


@pytest.fixture(params=["transformers_url", "own_url"])
def either(request, remote):
    return remote(request.getfixturevalue(request.param))


@pytest.fixture
def parity(model, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", KEY)
    noise((200, 150)).save(tmp_path / "noise.png")

    def run(url, as_json=True):
        flags = ["--model", model, "--against-server", url, "--max-tokens", "6", *ON_CPU]
        flags += ["--json"] if as_json else []
        capfd.readouterr()
        status = main(["parity", str(tmp_path / "noise.png"), "-q", "What is it?", *flags])
        out = capfd.readouterr().out
        return status, json.loads(out) if as_json else out

    return run


@pytest.fixture
def backend(remote, own_url):
    return remote(own_url)


# The other promises need forced tokens, or a token event for each token, or name local limits.
for _name in [
    "test_spec_is_consistent",
    "test_prepare_gives_a_shape_for_each_picture_and_frame",
    "test_tokens_spell_the_text_and_carry_alternatives",
    "test_a_background_request_writes_nothing_and_changes_no_answer",
    "test_requests_and_events_pickle",
    "test_a_seed_repeats_an_answer",
    "test_top_k_narrows_the_draw",
    "test_a_penalty_changes_the_answer",
    "test_the_start_of_a_stop_string_is_not_lost",
    "test_a_schema_or_a_regex_shapes_the_answer",
    "test_a_shape_that_cannot_be_enforced_is_refused_at_once",
    "test_cancel_before_reading_ends_the_stream_and_can_be_repeated",
    "test_bad_sampling_is_refused_at_once",
    "test_an_overlong_prompt_can_be_counted_but_not_streamed",
]:
    globals()[_name] = getattr(contract, _name)


@pytest.mark.parametrize(
    "asked",
    [question(colour="red", tokens=8), request(user(clip(2), "What moves?"))],
    ids=["picture", "video"],
)
def test_a_server_answers_as_the_local_model_does(either, local, asked):
    *events, done = either.stream(asked)
    *expected, expected_done = local.stream(either.as_sent(asked))
    assert text_of(events).strip() == text_of(expected).strip() != ""
    assert done.finish_reason == "length"
    assert done.usage.prompt_tokens == expected_done.usage.prompt_tokens
    assert done.usage.completion_tokens == asked.sampling.max_tokens


def test_simultaneous_users_get_their_own_answers(either):
    requests = [question(colour=colour, tokens=8) for colour in ("red", "blue", None)]
    alone = [answer(either, each) for each in requests]
    streams = [either.stream(each) for each in requests]
    assert [text_of(stream) for stream in reversed(streams)] == alone[::-1]


def test_an_answer_ends_before_its_stop_string(either):
    whole = answer(either, question(tokens=12))
    stop = whole[3:5]
    *events, done = either.stream(question(tokens=12, stop=(stop,)))
    assert (text_of(events), done.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_cancelling_frees_the_server_for_the_next_question(either):
    expected, endless = answer(either), either.stream(question(tokens=8000))
    read_until(endless, Text)
    endless.cancel()
    assert read_until(endless, Done).finish_reason == "cancelled"
    assert answer(either) == expected


def test_a_temperature_takes_effect_unless_top_k_leaves_one_token(either):
    def drawn(**options):
        asked = (question(tokens=8, temperature=1.5, seed=seed, **options) for seed in (1, 2))
        return {answer(either, each) for each in asked}

    assert len(drawn()) == 2
    assert drawn(top_k=1) == {answer(either, question(tokens=8))}


def test_what_transformers_serve_refuses_or_ignores_is_told(remote, transformers_url):
    backend = remote(transformers_url)
    with pytest.raises(InputError, match="repetition_penalty"):
        answer(backend, question(repetition_penalty=1.2))
    with pytest.raises(InputError, match="did not enforce the JSON schema"):
        answer(backend, question(json_schema=SCHEMA, tokens=20))
    answer(backend, replace(question(), top_logprobs=3))
    assert "no log-probabilities" in backend.notes[0]


def test_our_api_refuses_a_wrong_key(own_url, connect, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_SERVER_KEY", "wrong")
    with pytest.raises(UnusableModelError, match="refused the key in VLM_DEMO_SERVER_KEY"):
        connect(server=own_url).default_model()


def test_parity_with_our_api_compares_every_step(parity, own_url):
    status, report = parity(own_url)
    assert (status, report["match"], report["first_divergence"]) == (0, True, None)
    assert report["tokens_compared"] == 6 and report["max_logprob_gap"] < 0.001


def test_parity_says_that_transformers_serve_gives_no_scores(parity, transformers_url):
    status, report = parity(transformers_url)
    assert (status, report["match"], report["tokens_compared"]) == (0, True, 0)
    assert report["max_logprob_gap"] is None
    assert any("no log-probabilities" in note for note in report["notes"])


def test_parity_fails_for_a_server_with_another_answer(parity, server):
    server.listing.body["data"].pop()
    status, report = parity(server.url)
    assert (status, report["match"], report["first_divergence"]) == (1, False, 0)
    assert any("11 on the server" in note for note in report["notes"])
    server.replies = [[delta("Zebra", [scored("Zebra")], finish="stop")]]
    status, table = parity(server.url, as_json=False)
    assert status == 1 and "server prefers" in table and "Mismatch from step 0" in table
