"""What reaches the model, and the form of what comes back."""

import base64
import io
import json
import logging
from dataclasses import replace

import openai
import pytest
from PIL import Image

from tests.support.api import api_server, data_url, file_part, image_part, png, refusal, user
from tests.support.files import write_pdf, write_video
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.api import replies
from vlm_demo.core.errors import ModelError, UnusableModelError
from vlm_demo.core.events import Done, Text, Timings, Token, Usage
from vlm_demo.core.options import Sampling
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload, Workspace


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def replay(api, *events):
    class Stream(list):
        def cancel(self):
            pass

        def awaits_verdict(self):
            return False

    api.backend.stream = lambda request: Stream(events)


def test_messages_keep_their_order_and_nothing_is_added(api):
    messages = [
        {"role": "developer", "content": "Be brief."},
        user("First ", image_part(), " then ", image_part(png("8", (40, 4000)))),
        {"role": "assistant", "content": "Yes."},
        user(image_part(), "And?"),
    ]
    api.create(messages=messages)
    assert prompt_of(api.backend.requests[0]) == (
        "[system]Be brief.\n[user]First <picture> then <picture>\n[assistant]Yes.\n"
        "[user]<picture>And?"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [{"type": "function", "function": {"name": "search_notes"}}]},
        {"tools": [{"type": "function"}], "tool_choice": "auto", "parallel_tool_calls": True},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}},
        {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "explicit"}},
        {"store": True, "service_tier": "flex", "prediction": {"type": "content", "content": "a"}},
    ],
)
def test_what_cannot_change_the_answer_is_accepted(api, options):
    part = image_part(detail="original") | {"prompt_cache_breakpoint": {"mode": "explicit"}}
    resent = {"role": "assistant", "content": "Yes.", "images": [], "tool_calls": None}
    resent |= {"provider_specific_fields": {"refusal": None}, "reasoning_content": "Hm."}
    reply = api.post(messages=[user(part, "A cat?"), resent, user("Sure?")], **options)
    assert reply.json()["choices"][0]["finish_reason"] == "stop"
    [request] = api.backend.requests
    assert prompt_of(request) == "[user]<picture>A cat?\n[assistant]Yes.\n[user]Sure?"
    assert (request.detail, request.sampling) == ("high", Sampling())


def test_every_option_reaches_the_backend(api):
    options = {"temperature": 0.5, "top_p": 0.9, "seed": 4, "top_k": 5, "repetition_penalty": 1.1}
    options |= {"presence_penalty": 1, "frequency_penalty": -1, "max_tokens": 9}
    assert api.post(stop="END", guided_regex="a+", user="someone", **options).status_code == 200
    [request] = api.backend.requests
    assert request.sampling == Sampling(stop=("END",), regex="a+", **options)
    assert request.owner == "api:127.0.0.1"


def test_the_servers_options_are_the_defaults(tmp_path, monkeypatch):
    given = {"temperature": 0.3, "top_p": 0.8, "seed": 5, "max_tokens": 7}
    with api_server(tmp_path, model=("m",), system="Be kind.", detail="low", **given) as api:
        api.play(ScriptedBackend(), monkeypatch)
        api.create(image_part(), temperature=None)
        own = [{"role": "system", "content": "Be curt."}, user(image_part(detail="high"))]
        api.create(messages=own, temperature=0, seed=0)
    first, second = api.backend.requests
    assert (first.sampling, first.detail) == (Sampling(**given), "low")
    assert prompt_of(first) == "[system]Be kind.\n[user]<picture>"
    assert second.sampling == replace(first.sampling, temperature=0, seed=0)
    assert (prompt_of(second), second.detail) == ("[system]Be curt.\n[user]<picture>", "high")


def test_what_real_clients_send_without_meaning_anything_is_accepted(api):
    earlier = api.create().choices[0].message.model_dump()
    messages = [
        {**user("Hi"), "name": "ann"},
        earlier,
        user({"type": "image_url", "image_url": data_url(png())}),
    ]
    idle = {"tools": [], "tool_choice": "auto", "logit_bias": {}, "store": False, "audio": None}
    idle |= {"modalities": ["text"], "metadata": {"a": "b"}, "n": None, "stop": [""], "top_k": -1}
    assert api.post(messages=messages, **idle).status_code == 200
    assert api.backend.requests[-1].sampling == Sampling()


def test_the_highest_detail_asked_for_holds(api):
    api.create(image_part(detail="low"), image_part(detail="low"))
    api.create(image_part(detail="low"), image_part(detail="auto"))
    assert [request.detail for request in api.backend.requests] == ["low", "medium"]


def test_a_picture_is_turned_upright(api):
    exif, jpeg = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (60, 20)).save(jpeg, "JPEG", exif=exif)
    api.create(image_part(jpeg.getvalue()))
    assert api.backend.requests[0].turns[0].parts[0].image.size == (20, 60)


def test_base64_may_be_wrapped_unpadded_and_long(api):
    bitmap = io.BytesIO()
    Image.effect_noise((1001, 1000), 50).save(bitmap, "BMP")
    wrapped = base64.encodebytes(bitmap.getvalue()).decode().rstrip("=\n")
    api.create(image_part(f"data:image/bmp;base64,{wrapped}"))
    seen = api.backend.requests[0].turns[0].parts[0].image
    assert seen.tobytes() == Image.open(bitmap).convert("RGB").tobytes()


@pytest.mark.slow
def test_a_pdf_goes_whole_with_its_text_and_picked_pages_are_never_dropped(api, tmp_path):
    texts = [f"This is what page {number} has to say." for number in range(1, 13)]
    pdf = write_pdf(tmp_path / "a.pdf", texts, password="key")
    assert "password" in refusal(api.post(file_part(pdf), "Sum up."))["message"]
    api.create(file_part(pdf, password="key"), "Sum up.")
    prompt = " ".join(prompt_of(api.backend.requests[0]).split())
    assert prompt.count("<picture>") == 12 and all(text in prompt for text in texts)

    api.backend.spec = replace(api.backend.spec, context_tokens=500)
    error = refusal(api.post(file_part(pdf, password="key", pages="1-12"), "Sum up."))
    assert error["code"] == "context_length_exceeded" and '"pages"' in error["message"]
    reply = api.create(file_part(pdf, password="key", pages="3,11"), "Sum up.")
    assert reply.pages == [{"file": "a.pdf", "page": page} for page in (3, 11)]
    prompt = " ".join(prompt_of(api.backend.requests[1]).split())
    assert [text for text in texts if text in prompt] == [texts[2], texts[10]]
    assert "12" in refusal(api.post(file_part(pdf, password="key", pages="13")))["message"]


def test_a_video_is_sampled_and_the_reply_says_so(api, tmp_path):
    url = data_url(write_video(tmp_path / "a.mp4", ["1", "2"]).read_bytes(), "video/mp4")
    reply = api.post({"type": "video_url", "video_url": {"url": url}}, "What?").json()
    assert prompt_of(api.backend.requests[0]) == f"[user]{'<frame>' * 8}What?"
    assert reply["notes"] == ["Saw 8 frames from the 2.0 s of Video 1, without sound."]


def test_files_do_not_outlast_their_request(api):
    assert api.post(image_part(), "What?").status_code == 200
    assert api.post(image_part(), "What?", path="/v1/reason").status_code == 200
    for path in ("/v1/chat/completions", "/v1/reason"):
        refusal(api.post(image_part(), image_part(png()[:100]), "What?", path=path))
    assert list(api.runtime.settings.data_dir.glob("*/*")) == []


def test_files_that_a_killed_server_left_are_deleted_at_the_next_start(tmp_path):
    with api_server(tmp_path, model=("scripted",)) as api:
        opened = Workspace(api.runtime.chat, tmp_path, Action())
        opened.__enter__().receive(Upload("left.png", lambda: [png()]))
    [left] = tmp_path.glob("requests/*/*")
    with api_server(tmp_path, model=("scripted",)):
        assert not left.exists()


def test_health_answers_a_monitors_head_request(api):
    assert api.http.head("/health").status_code == 200


def test_chunks_come_in_openais_order(api):
    *chunks, last = events_of(api.post(n=2, stream=True, stream_options={"include_usage": True}))
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, last]}) == 1
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert last["choices"] == []
    assert last["usage"] == {"prompt_tokens": 1, "completion_tokens": 4, "total_tokens": 5}
    for index in (0, 1):
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert [(choice["delta"], choice["finish_reason"]) for choice in own] == [
            ({"role": "assistant", "content": ""}, None),
            ({"content": "An"}, None),
            ({"content": " answer."}, None),
            ({}, "stop"),
        ]
    assert all("usage" not in chunk for chunk in events_of(api.post(stream=True)))


def test_logprobs_keep_half_characters_and_stay_finite_and_hide_the_cache(api):
    halves = Token(1, b"\xc3", -1.0), Token(2, b"\xa9", float("-inf"))
    done = Done("stop", Usage(50, 3, cached_tokens=41), Timings())
    replay(api, *halves, Text("é"), Token(3, b"<end>", -0.5), done)
    reply = api.post(logprobs=True).json()
    assert reply["choices"][0]["logprobs"]["content"] == [
        {"token": "\\xc3", "logprob": -1.0, "bytes": [195], "top_logprobs": []},
        {"token": "\\xa9", "logprob": -9999.0, "bytes": [169], "top_logprobs": []},
    ]
    assert reply["usage"] == {"prompt_tokens": 50, "completion_tokens": 3, "total_tokens": 53}


def test_logprobs_are_refused_for_a_server_that_gives_none(api):
    replay(api, Text("Hello"), Done("stop", Usage(1, 1), Timings()))
    assert "no logprobs" in refusal(api.post(logprobs=True))["message"]
    assert api.say() == "Hello"


def test_a_failure_midway_is_an_error_and_not_an_ending(api):
    api.backend.script = lambda request: ["Half an", ModelError("It broke.")]
    assert refusal(api.post(), 500)["type"] == "server_error"
    choices = []
    with pytest.raises(openai.APIError, match="It broke"):
        for chunk in api.create(stream=True):
            choices += chunk.choices
    assert "".join(choice.delta.content for choice in choices) == "Half an"
    assert not any(choice.finish_reason for choice in choices)


def test_an_answer_that_the_server_stops_is_not_passed_off_as_finished(api):
    replay(api, Text("Half"), Done("cancelled", Usage(1, 1), Timings()))
    assert "stopped" in refusal(api.post(), 503)["message"]


@pytest.mark.parametrize("error", [KeyError("my secret"), UnusableModelError("Not a model.")])
def test_our_own_faults_are_500_and_log_no_prompt(api, caplog, error):
    def fail(request):
        raise error

    api.backend.prepare = fail
    with caplog.at_level(logging.DEBUG, "vlm_demo"):
        assert "secret" not in refusal(api.post("my secret"), 500)["message"]
    assert "secret" not in caplog.text


def test_a_list_of_models_that_cannot_be_had_is_an_error(api, monkeypatch):
    def fail(runtime):
        raise ModelError("The server is down.")

    monkeypatch.setattr(type(api.runtime), "served_models", property(fail))
    assert refusal(api.http.get("/v1/models"), 500)["message"] == "The server is down."


def test_the_description_matches_the_routes_and_their_replies(api):
    document = api.http.get("/openapi.json").json()
    assert document == api.http.get("/v1/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert {"messages", "top_k", "stream_options"} <= schemas["ChatRequest"]["properties"].keys()
    assert schemas["ChatRequest"]["required"] == ["messages", "model"]
    links = json.dumps(document).split("#/components/schemas/")[1:]
    assert {link.partition('"')[0] for link in links} == schemas.keys()
    assert "schema" in schemas["ExtractRequest"]["properties"]
    assert document["paths"].pop("/v1/extract")  # it needs a file, and has tests of its own
    for path, item in document["paths"].items():
        response = (
            api.post(path=path) if "post" in item else api.http.get(path.format(model=api.model))
        )
        assert response.status_code == 200, path
    replies.ReasonReply.model_validate(api.post(path="/v1/reason").json())
    assert "notes" not in schemas["ChatCompletion"]["required"]
    assert api.post().json().keys() == {*schemas["ChatCompletion"]["required"]}
