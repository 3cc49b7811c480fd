"""Bad requests get OpenAI's error, naming the cause, and never reach a model."""

import io
import json
import struct
import zlib

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.api import (
    api_server,
    data_url,
    file_part,
    image_part,
    png,
    refusal,
    text_part,
    user,
)
from tests.support.files import write_pdf, write_video
from tests.support.scripted import ScriptedBackend
from vlm_demo.api.shapes import ChatRequest, ExtractRequest, ReasonRequest, UfoRequest
from vlm_demo.core.limits import Limits

CHAT = "/v1/chat/completions"
PART = "messages[0].content[0]"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}


def with_part(part):
    return {"messages": [user(part)]}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": []}]}, "messages[0].content"),
        ({"messages": [{**user("a"), "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (with_part({"type": "input_audio", "input_audio": {}}), PART),
        (with_part({"type": "text"}), f"{PART}.text"),
        (with_part({"type": "file", "file": {"file_id": "f"}}), f"{PART}.file.file_id"),
        (with_part({"type": "file", "file": {}}), f"{PART}.file.file_data"),
        (with_part(image_part(detail="huge")), f"{PART}.image_url.detail"),
        (with_part(image_part("data:image/png;base64,!!!!")), f"{PART}.image_url.url"),
        (with_part(image_part("data:image/png,abcd")), f"{PART}.image_url.url"),
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"seed": 2**63}, "seed"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"frequency_penalty": -3}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"stop": list("abcde")}, "stop"),
        ({"stop": [1]}, "stop[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": SCHEMA, "guided_regex": "a"}, None),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [{**user("a"), "images": ["abcd"]}]}, "messages[0].images"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tool_choice": {"allowed_tools": {"mode": "required"}}}, "tool_choice"),
        ({"function_call": {"name": "f"}}, "function_call"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"min_p": 0.1}, "min_p"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_a_bad_or_unsupported_option_is_named(api, options, param):
    error = refusal(api.post(stream=True, **options))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert (param or "") in error["message"] and not api.backend.requests


def test_only_served_models_can_be_named(api, tmp_path):
    for name in ("smolvlm-256m", "someone/model", str(tmp_path), ""):
        with pytest.raises(openai.NotFoundError) as refused:
            api.create(model=name)
        assert refused.value.code == "model_not_found"
    refusal(api.http.get("/v1/models/smolvlm-256m"), 404)


def test_local_paths_are_never_read(api, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(png())
    for url in (str(path), path.as_uri(), "a.png", ""):
        assert "data URL" in refusal(api.post(image_part(url)))["message"]
        refusal(api.post({"type": "video_url", "video_url": {"url": url}}))
        refusal(api.post({"type": "file", "file": {"filename": str(path), "file_data": url}}))
    assert not api.backend.requests


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "empty"), (b"words", "supported format"), (png()[:100], "damaged")]
)
def test_a_bad_file_is_named(api, data, cause):
    message = refusal(api.post(image_part(), image_part(data)))["message"]
    assert message.startswith("Picture 2") and cause in message


def test_only_a_users_message_takes_files(api):
    messages = [{**user(image_part()), "role": "system"}, user("What?")]
    assert "Message 1" in refusal(api.post(messages=messages))["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b'{"temperature": NaN}',
        b'{"model": "scripted", "messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"seed": ' + b"9" * 5000 + b"}",
        b'{"metadata": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
        b'{"metadata": [' + b"0," * 300_000 + b"0]}",
    ],
    ids=lambda body: repr(body[:16]),
)
def test_a_body_that_is_no_plain_json_object(api, body):
    assert "body" in refusal(api.http.post(CHAT, content=body))["message"]


def test_unknown_routes_and_wrong_methods(api):
    for method, path in [("POST", "/v1/embeddings"), ("GET", "/v1"), ("DELETE", "/v1/files/1")]:
        assert refusal(api.http.request(method, path), 404)["code"] == "unknown_url"
    for method, path, allowed in [
        ("GET", CHAT, "POST"),
        ("GET", "/chat/completions", "POST"),
        ("POST", "/v1/models", "GET, HEAD"),
    ]:
        response = api.http.request(method, path)
        assert refusal(response, 405) and response.headers["allow"] == allowed


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    limits = Limits(file_mb=0.1, files=2, pdf_pages=2, video_minutes=0.02, message_chars=50)
    with (
        api_server(tmp_path_factory.mktemp("strict"), model=("m",), limits=limits) as api,
        pytest.MonkeyPatch.context() as patch,
    ):
        api.play(ScriptedBackend(), patch)
        yield api


def header_of_a_huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    return png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]


@pytest.mark.parametrize("path", [CHAT, "/v1/reason"])
@pytest.mark.parametrize(
    ("parts", "options", "limit"),
    [
        ([image_part(data_url(bytes(100_001)))], {}, "0.1 MB a file"),
        ([image_part(b"not even read")] * 3, {}, "2 a message"),
        ([image_part(), image_part(header_of_a_huge_png())], {}, "210 megapixels"),
        (["a" * 30, "b" * 30], {}, "50"),
        ([], {"max_tokens": 16_385}, "16,384 new tokens"),
    ],
)
def test_each_limit_is_named(strict, path, parts, options, limit):
    error = refusal(strict.post(*parts, "?", path=path, **options))
    assert f"limit of {limit}" in error["message"] and not strict.backend.requests


@pytest.mark.slow
def test_the_limits_on_samples_pages_and_minutes(strict, tmp_path):
    assert "limit of 8 samples" in refusal(strict.post(n=9))["message"]
    pdf = write_pdf(tmp_path / "a.pdf", ["1", "2", "3"])
    assert "limit of 2 pages" in refusal(strict.post(file_part(pdf)))["message"]
    video = write_video(tmp_path / "a.mp4", ["1", "2"])
    assert "limit of 0.02 minutes" in refusal(strict.post(file_part(video)))["message"]


def test_many_messages_cannot_add_up_to_unbounded_pixels(strict):
    blank = io.BytesIO()
    Image.new("1", (4000, 3000)).save(blank, "PNG")
    messages = [user(image_part(blank.getvalue()))] * 5
    assert "32 megapixels together" in refusal(strict.post(messages=messages))["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_is_bounded_while_it_is_read(strict, chunked):
    pieces = [b" " * 1_000_000] * 17
    response = strict.http.post(CHAT, content=iter(pieces) if chunked else b"".join(pieces))
    assert "0.1 MB a file" in refusal(response, 413)["message"]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
scalars |= st.sampled_from([0, 1, 2, 0.5, 10**400, "user", "text", "file", data_url(png())])
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)
FULL_CHAT = {
    "model": "scripted",
    "messages": [
        {"role": "system", "content": "Be brief."},
        user(
            image_part(detail="low"),
            {"type": "file", "file": {"filename": "a", "file_data": data_url(png()), "pages": "1"}},
            text_part("What?"),
        ),
    ],
}
BODIES = {
    CHAT: (
        {**FULL_CHAT, "stop": ["x"], "response_format": SCHEMA, "stream_options": {}},
        ChatRequest,
    ),
    "/v1/reason": (FULL_CHAT, ReasonRequest),
    "/v1/extract": ({**FULL_CHAT, "schema": {"properties": {"a": {"enum": [1]}}}}, ExtractRequest),
    "/chat/completions": ({"prompt": "USER: <image>\nWhat?", "image": data_url(png())}, UfoRequest),
}


def no_values(request):
    return json.dumps(dict.fromkeys(json.loads(request.sampling.json_schema)["properties"]))


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_body_makes_the_server_fail(api, path, data):
    sound, shape = BODIES[path]
    if shape is ExtractRequest:
        api.backend.script = no_values
    body = json.loads(json.dumps(sound))
    spots = [*places(body), *((body, name) for name in shape.model_fields)]
    for _ in range(data.draw(st.integers(1, 2))):
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        holder[key] = data.draw(values)
    response = api.http.post(path, content=json.dumps(body))
    if response.status_code != 200:
        refusal(response, 404 if response.status_code == 404 else 400)
