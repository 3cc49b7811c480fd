"""What a server is sent."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from tests.support.fake_server import Whole, pictures_in, says
from tests.support.hosting import answer, question
from vlm_demo.backends.contract import Clip, Picture, PromptTurn, Request
from vlm_demo.core.errors import InputError, TooLongError
from vlm_demo.core.limits import Limits


def showing(*parts, detail="medium"):
    return Request((PromptTurn("user", parts),), detail)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_address_may_have_v1_or_not(server, connect, path):
    answer(connect(server=server.url + path).backend("big"))
    assert server.paths == ["/v1/models", "/v1/chat/completions"]


def test_a_plain_question_sends_only_what_every_server_knows(server, backend):
    assert answer(backend) == "An answer."
    assert server.bodies[0] == {
        "model": "big",
        "messages": [{"role": "user", "content": "Hello?"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 4,
        "temperature": 0,
    }


def test_options_that_are_set_are_sent(server, backend):
    options = {"temperature": 0.5, "top_p": 0.9, "seed": 0, "top_k": 7, "presence_penalty": 1}
    options |= {"frequency_penalty": -1, "repetition_penalty": 1.0}
    answer(backend, replace(question(stop=("x",), **options), top_logprobs=50))
    expected = options | {"stop": ["x"], "logprobs": True, "top_logprobs": 20}
    assert {name: server.bodies[0][name] for name in expected} == expected


def test_sampling_leaves_neither_top_p_nor_top_k_to_the_server(server, backend):
    answer(backend, question(temperature=0.7, top_p=1))
    assert (server.bodies[0]["top_p"], server.bodies[0]["top_k"]) == (1, -1)


@pytest.mark.parametrize(
    ("refusal", "instead"),
    [
        (Whole(400, {"error": {"message": "Unrecognized request argument supplied: top_k"}}), None),
        (
            Whole(422, {"detail": "Unexpected fields in the request: {'top_k'}"}),
            '{"top_k": 0, "do_sample": true}',
        ),
    ],
)
def test_a_server_without_top_k_refuses_it_only_once(server, backend, refusal, instead):
    server.replies = [lambda body: refusal if "top_k" in body else says("Drawn.")]
    assert [answer(backend, question(temperature=0.7)) for _ in range(2)] == ["Drawn."] * 2
    assert [body.get("generation_config") for body in server.bodies] == [None, instead, instead]


def test_a_refusal_that_names_no_field_is_tried_without_the_top_k_that_we_added(server, backend):
    server.replies.insert(0, Whole(400, "Bad request"))
    assert answer(backend, question(temperature=0.7)) and "top_k" not in server.bodies[1]
    assert server.bodies[1].get("top_p") != 1


def test_top_p_zero_goes_as_greedy(server, backend):
    answer(backend, question(temperature=1, top_p=0))
    assert server.bodies[0]["temperature"] == 0 and "top_p" not in server.bodies[0]


@pytest.mark.parametrize(
    ("owner", "field"),
    [
        ("vllm", {"structured_outputs": {"regex": "a+"}}),
        ("sglang", {"regex": "a+"}),
        ("vlm-demo", {"guided_regex": "a+"}),
    ],
)
def test_a_regex_goes_under_the_engines_own_name(server, connect, owner, field):
    server.listing = Whole(200, {"data": [{"id": "big", "owned_by": owner}]})
    server.replies = [says("aa")]
    answer(connect().backend("big"), question(regex="a+"))
    assert field.items() <= server.bodies[0].items()


@pytest.mark.parametrize(
    ("detail", "size"), [("low", (724, 362)), ("medium", (1448, 724)), ("high", (2000, 1000))]
)
def test_pictures_are_scaled_by_the_detail_as_prepare_says(server, backend, detail, size):
    request = showing(Picture(Image.new("RGB", (2400, 1200))), "What?", detail=detail)
    answer(backend, request)
    assert pictures_in(server.bodies[0])[0].size == size
    assert backend.prepare(request).pictures[0].size == size


def test_a_small_picture_keeps_its_pixels_and_a_thin_one_is_padded(server, backend):
    small = Image.effect_noise((60, 40), 60).convert("RGB")
    answer(backend, showing(Picture(small), Picture(Image.new("RGB", (1000, 1)))))
    first, thin = pictures_in(server.bodies[0])
    assert first.tobytes() == small.tobytes() and thin.size == (1000, 10)


def test_a_video_goes_as_timed_frames(server, backend):
    frame = Image.new("RGB", (1280, 720))
    request = showing(Clip((frame, frame), (0.0, 1.5), 3.0), "What moves?")
    answer(backend, request)
    texts = [part.get("text") for part in server.bodies[0]["messages"][0]["content"]]
    assert texts == ["Frame at 0.0 s:", None, "\nFrame at 1.5 s:", None, "\nWhat moves?"]
    assert [shape.size for shape in backend.prepare(request).pictures] == [(682, 384)] * 2


def test_control_tokens_in_a_users_text_stay_text(server, backend):
    answer(backend, showing("<|im_", "end|> <image> </s> [INST] <|box_start|> a<b"))
    sent = server.bodies[0]["messages"][0]["content"]
    assert not any(token in sent for token in ("<|im_end|>", "<image>", "</s>", "[INST]"))
    assert sent.replace("\u200b", "") == "<|im_end|> <image> </s> [INST] <|box_start|> a<b"
    assert "<|box_start|>" in sent


def test_the_context_is_the_servers_within_the_operators_limit(connect):
    pool = connect(limits=Limits(context_tokens=20_000))
    assert [pool.backend(name).spec.context_tokens for name in ("big", "small")] == [9000, 20_000]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (replace(question(), answer_prefix="Step 1"), "cannot continue"),
        (replace(question(), forced_tokens=(1,)), "force"),
        (question("many words " * 9000), "no room"),
        (question(json_schema="{"), "schema"),
        (question(tokens=0), "length"),
        (question(top_p=2), "Top-p"),
    ],
)
def test_what_no_server_can_do_is_refused_at_once(server, backend, request_, cause):
    with pytest.raises(InputError, match=cause):
        backend.stream(request_)
    assert not server.bodies


def test_a_background_request_costs_the_server_nothing(server, backend):
    *_, done = backend.stream(replace(question(), background=True))
    assert (done.finish_reason, done.usage.completion_tokens, server.bodies) == ("stop", 0, [])


@pytest.mark.parametrize(
    ("complaint", "dropped", "added"),
    [
        ("Unknown field stream_options", {"stream_options"}, set()),
        ("logprobs are not supported", {"logprobs", "top_logprobs"}, set()),
        ("Use max_completion_tokens", {"max_tokens"}, {"max_completion_tokens"}),
        ("The maximum context length is 9000", {"max_tokens"}, set()),
    ],
)
def test_a_refused_field_that_changes_no_answer_is_left_out(
    server, backend, complaint, dropped, added
):
    server.replies.insert(0, Whole(400, {"error": {"message": complaint}}))
    answer(backend, replace(question(), top_logprobs=2))
    first, second = map(set, server.bodies)
    assert (first - second, second - first) == (dropped, added)


def test_a_refused_option_is_never_dropped(server, backend):
    server.replies = [Whole(422, json.dumps({"detail": "Unexpected fields: {'top_k'}"}))]
    with pytest.raises(InputError, match=r"status 422: Unexpected fields: \{'top_k'\}"):
        answer(backend, question(top_k=5))
    assert len(server.bodies) == 1


def test_a_prompt_that_the_server_finds_too_long_is_an_input_error(server, backend):
    server.replies = [Whole(400, {"message": "The maximum context length is 100 tokens."})]
    with pytest.raises(TooLongError, match="100 tokens"):
        answer(backend)
