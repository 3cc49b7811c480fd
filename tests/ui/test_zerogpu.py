"""The whole server as a ZeroGPU Space, with the real `spaces` and a real fork for each lease."""

import base64
import json
import os
import signal
import sys

import openai
import pytest
from playwright.sync_api import expect

from tests.support import zerogpu
from tests.support.files import write_pdf, write_video
from tests.support.miniatures import miniature
from tests.support.server import ROOT, serving

pytestmark = pytest.mark.slow
MOST_SECONDS = 25
HELLO = [{"role": "user", "content": "Hello"}]
TOKEN = f"a.{base64.urlsafe_b64encode(json.dumps({}).encode()).decode()}.c"
ON_A_GPU = pytest.param(True, id="gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=[pytest.param(False, id="imitated"), ON_A_GPU])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("space")
    models = {"qwen": miniature("qwen2_vl"), "llava": miniature("llava")}
    entries = (f'[models.{n}]\nsource = "{path}"\n' for n, path in models.items())
    (folder / "catalog.toml").write_text("".join(entries))
    with zerogpu.scheduling(folder) as scheduler:
        env = scheduler.env | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
            "TEST_REAL_GPU": "1" if request.param else "",
            "SPACE_ID": "someone/demo",
            "VLM_DEMO_API": "1",
            "VLM_DEMO_TABS": "chat,reason,compare,batch",
            "VLM_DEMO_CATALOG": "catalog.toml",
            "VLM_DEMO_MODEL": "qwen,llava",
            "VLM_DEMO_MAX_TOKENS": "16",
            "VLM_DEMO_DETAIL": "low",  # a CPU must finish in a lease meant for a GPU
            "VLM_DEMO_LIMIT_GPU_SECONDS": str(MOST_SECONDS),
        }
        command = (sys.executable, "-m", zerogpu.__name__)
        with serving(folder, "--dtype", "float32", command=command, env=env) as (url, server):
            scheduler.url, scheduler.server_pid = url, server.pid
            scheduler.log = (folder / "server.log").read_text()
            scheduler.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            yield scheduler
        assert server.returncode == 0


@pytest.fixture
def space(running):
    zerogpu.reset(running)
    return running


def ask(space, **options):
    options = {"model": "qwen", "messages": HELLO, **options}
    return space.client.chat.completions.create(**options)


def started(space):
    """A long answer that has begun to arrive."""
    stream = ask(space, stream=True, max_tokens=8000)
    assert any(chunk.choices[0].delta.content for chunk in stream)
    return stream


def ended_leases(space):
    for _ in space.leases:
        assert space.released.acquire(timeout=20)
    return len(space.leases)


def seconds(space):
    return [int(lease["durationSeconds"]) for lease in space.leases]


def test_models_load_before_the_page_opens(space):
    assert space.log.index("Loading llava") < space.log.index("vlm-demo is at")


def test_a_child_process_gives_the_answer_of_plain_transformers(space):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(miniature("qwen2_vl"))
    model = AutoModelForImageTextToText.from_pretrained(miniature("qwen2_vl"))
    inputs = processor.apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = processor.decode(model.generate(**inputs, max_new_tokens=16)[0, -16:])

    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(space, stream=True)]
    assert "".join(pieces).strip() == expected.strip()
    assert len(pieces) > 4
    assert ended_leases(space) == 1
    assert space.children not in ([], [space.server_pid])

    space.reuses = True
    assert ask(space).choices[0].message.content == "".join(pieces)
    assert space.released.acquire(timeout=20)
    assert len(space.children) == 1


def test_the_lease_suits_the_request_and_is_charged_to_the_caller(space):
    ask(space, max_tokens=1, extra_headers={"X-IP-Token": TOKEN})
    assert len(ask(space, max_tokens=70, stop=list("aeio"), n=3).choices) == 3
    started(space).close()
    assert ended_leases(space) == 3
    assert seconds(space) == [15, 21, MOST_SECONDS]
    assert [lease.get("token") for lease in space.leases] == [TOKEN, None, None]


def test_a_lease_starts_after_the_server_has_decoded_a_video(space, tmp_path):
    video = base64.b64encode(write_video(tmp_path / "a.mp4", "ab").read_bytes()).decode()
    content = [{"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{video}"}}]
    reply = ask(space, messages=[{"role": "user", "content": content}], timeout=60)
    assert reply.usage.completion_tokens == 16
    assert ended_leases(space) == 1


def test_a_child_that_dies_ends_the_answer_with_its_cause(space):
    stream = started(space)
    os.kill(space.children[-1], signal.SIGKILL)
    with pytest.raises(openai.APIError, match="GPU task aborted"):
        list(stream)
    assert ended_leases(space) == 1
    assert ask(space).choices[0].message.content
    assert space.released.acquire(timeout=20)


@pytest.mark.browser
@pytest.mark.parametrize(
    ("tab", "answers", "last"), [("compare", 2, ".facts >> nth=1"), ("reason", 3, ".outcome .mark")]
)
def test_all_of_an_action_shares_one_lease(space, visit, tmp_path, tab, answers, last):
    user = visit(space.url, tab, extra_http_headers={"X-IP-Token": TOKEN})
    user.ask("What is this?", write_pdf(tmp_path / "a.pdf", ["Printed words"]))
    expect(user.log.locator(last)).to_be_visible()
    assert ended_leases(space) == 1
    assert seconds(space) == [round(15 + answers * (1 + 16 / 35))]
    assert space.leases[0]["token"] == TOKEN


@pytest.mark.browser
def test_stop_while_waiting_for_a_gpu_and_a_spent_quota(space, visit):
    user = visit(space.url)
    space.gate.clear()
    user.ask("Hello")
    expect(user.log).to_contain_text("Waiting for a GPU")
    user.input.get_by_role("button", name="Stop").click()
    expect(user.log).to_contain_text("stopped")
    space.gate.set()
    assert space.released.acquire(timeout=20)

    space.quota_spent = True
    user.ask("Again")
    expect(user.log).to_contain_text("GPU time on Hugging Face is used up")


@pytest.mark.browser
def test_a_run_takes_one_lease_of_its_visitors_at_each_start(space, visit, tmp_path):
    (tmp_path / "quiz.csv").write_text("question\nOne?\nTwo?\n")
    user = visit(space.url, "batch", extra_http_headers={"X-IP-Token": TOKEN})
    user.attach(tmp_path / "quiz.csv")
    expect(user.files).to_contain_text("quiz.csv")
    space.quota_spent = True
    user.button("Run").click()
    expect(user.progress).to_contain_text("GPU time on Hugging Face is used up")
    space.quota_spent = False
    user.button("Continue").click()
    expect(user.progress).to_contain_text("2 of 2 rows done")
    assert ended_leases(space) == 1 and space.leases[0]["token"] == TOKEN
