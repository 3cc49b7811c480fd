import base64
from types import SimpleNamespace

import pytest

from tests.support.api import png, refusal
from tests.support.scripted import prompt_of
from vlm_demo.api.ufo import _model_for
from vlm_demo.core.options import Sampling

BODY = {
    "model": "llava-v1.5-7b",
    "prompt": "A chat. USER: <image>\nWhat? ",
    "temperature": 0.0,
    "top_p": 0.0,
    "max_new_tokens": 2048,
    "image": base64.b64encode(png()).decode(),
}
ASKED = "[user]<picture>What?"
FRAMED = f"[system]A chat.\n{ASKED}"
CHATML = "<|im_start|>user\n<image>\nWhat?<|im_end|>"


def post(api, **changes):
    return api.http.post("/chat/completions", json=BODY | changes)


def test_the_answer_is_bare_text(api):
    api.backend.script = lambda request: " An answer."
    assert post(api, temperature=0.001, stop="</s>").json() == {"text": "An answer."}
    assert api.backend.requests[0].sampling == Sampling(2048, 0, 0, stop=("</s>",))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("A chat. USER: <image>\nWhat? ", FRAMED),
        ("A chat. USER: <image>\nWhat? ASSISTANT:", FRAMED),
        ("A chat. " + "USER: <image>\nWhat? " * 3, FRAMED),
        ("[INST] <image>\nWhat? [/INST]", ASKED),
        ("[INST] <image>\nWhat? [/INST] <image>\nWhat? </s>", ASKED),
        ("[INST] <<SYS>>\nA chat.\n<</SYS>>\n\n<image>\nWhat? [/INST]", FRAMED),
        (f"<|im_start|>system\nA chat.<|im_end|>{CHATML}", FRAMED),
        (f"<|im_start|>system\nA chat.<|im_end|>{CHATML * 2}<|im_start|>assistant\n", FRAMED),
        ("What?", ASKED),
        ("<image>\nWhat?", ASKED),
        ("USER: Is <image> like <image>?", "[user]Is <picture> like ?"),
        (
            "USER: <image>\nIt says USER: a ASSISTANT: b ",
            "[user]<picture>It says USER: a ASSISTANT: b",
        ),
        ("USER: <image>\nWhat? ASSISTANT: 7</s>USER: Why? ", f"{ASKED}\n[assistant]7\n[user]Why?"),
    ],
)
def test_each_template_is_read_back_into_messages(api, prompt, expected):
    assert post(api, prompt=prompt).status_code == 200
    assert prompt_of(api.backend.requests[0]) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"image": None},
        {"image": ""},
        {"image": "not base64!"},
        {"prompt": " "},
        {"prompt": "word " * 5000},
        {"prompt": "a" * 100_001},
        {"max_new_tokens": -1},
        {"max_new_tokens": 16_385},
        {"stream": True},
    ],
    ids=lambda changes: str(changes)[:24],
)
def test_a_failure_is_never_a_successful_answer(api, changes):
    refusal(post(api, **changes))
    assert not api.backend.requests


def test_a_llava_name_finds_the_nearest_served_model(api):
    runtime = SimpleNamespace(served_models=["qwen2-vl-2b", "llava-1.5-13b", "llava-1.5-7b"])
    assert _model_for(runtime, "llava-v1.5-7b") == "llava-1.5-7b"
    assert _model_for(runtime, "qwen2-vl-2b") == "qwen2-vl-2b"
    refusal(post(api, model="someone/other"), 404)


def test_openais_request_works_there_too(api):
    assert api.post(path="/chat/completions").json()["object"] == "chat.completion"
