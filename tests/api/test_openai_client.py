"""Every option, with the official client, on miniature models behind the page's server."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.api import data_url, file_part, image_part, png, refusal, user
from tests.support.files import write_pdf, write_video
from vlm_demo.core.messages import Message
from vlm_demo.tasks.reply import Reply

pytestmark = pytest.mark.slow
WILD = {"temperature": 2, "max_tokens": 12}


def tokens_of(live, **options):
    choice = live.create(logprobs=True, **options).choices[0]
    return [bytes(entry.bytes) for entry in choice.logprobs.content]


def test_lists_exactly_the_served_models(live):
    names = [model.id for model in live.client.models.list()]
    assert names == list(live.runtime.settings.model)
    assert live.client.models.retrieve(names[1]).id == names[1]


def test_our_routes_stand_before_the_pages(live):
    assert "/v1/chat/completions" in live.http.get("/openapi.json").json()["paths"]
    assert refusal(live.http.get("/v1/nothing"), 404)["code"] == "unknown_url"
    assert live.http.get("/health").json()["status"] == "ok"
    assert "text/html" in live.http.get("/").headers["content-type"]


@pytest.mark.parametrize("which", [0, 1])
def test_a_picture_and_a_question_get_the_answer_of_chat(live, tmp_path, which):
    runtime, model = live.runtime, live.runtime.settings.model[which]
    (tmp_path / "a.png").write_bytes(png())
    question = Message("user", "What?", runtime.files.attach_all([tmp_path / "a.png"]))
    expected, options = Reply(model), runtime.settings.chat_options
    for event in runtime.chat.answer(model, [question], options, {}, runtime.begin("")):
        expected.apply(event)
    reply = live.create(image_part(), "What?", model=model)
    assert reply.choices[0].message.content == expected.streamed
    assert reply.choices[0].finish_reason == expected.done.finish_reason
    usage = expected.done.usage
    assert reply.usage.to_dict() == {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def test_a_stream_adds_up_to_the_whole_answer(live):
    options = {"n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2, **WILD}
    whole = live.create(image_part(), "What?", **options)
    body = live.body(image_part(), "What?", stream_options={"include_usage": True}, **options)
    with live.client.chat.completions.stream(**body) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        gathered = stream.current_completion_snapshot
    assert chunks[-1].usage == whole.usage
    for ours, theirs in zip(gathered.choices, whole.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert ours.finish_reason == theirs.finish_reason
        assert [t.bytes for t in ours.logprobs.content] == [
            t.bytes for t in theirs.logprobs.content
        ]


def test_lengths(live):
    assert live.create().usage.completion_tokens == 8  # the server's own default
    reply = live.create(max_tokens=5, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_seed_repeats_a_sample(live):
    assert live.say(seed=1, **WILD) == live.say(seed=1, **WILD) != live.say(seed=-2, **WILD)
    assert live.say(**WILD) != live.say(**WILD)


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_p": 1e-6}, {"extra_body": {"top_k": 1}}])
def test_top_p_and_top_k_narrow_the_choice(live, narrow):
    greedy = live.say(temperature=0, max_tokens=12)
    assert live.say(seed=1, **WILD, **narrow) == greedy != live.say(seed=1, **WILD)


@pytest.mark.parametrize(
    "penalty",
    [
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"extra_body": {"repetition_penalty": 0.1}},
    ],
)
def test_a_reward_for_repeating_makes_the_model_repeat(live, penalty):
    plain, rewarded = tokens_of(live, max_tokens=24), tokens_of(live, max_tokens=24, **penalty)
    assert len(set(rewarded)) < len(set(plain))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [str, lambda stop: ["never said", stop]])
def test_an_answer_ends_before_its_stop_string(live, stream, form):
    full = live.say(seed=1, **WILD)
    stop = full[5:8]
    reply = live.create(seed=1, stop=form(stop), stream=stream, **WILD)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join((c.delta if stream else c.message).content or "" for c in choices)
    assert (text, choices[-1].finish_reason) == (full[: full.index(stop)], "stop")


def test_samples_differ_and_a_seed_repeats_them(live):
    first, second = (live.create(n=3, seed=7, **WILD) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert texts == [choice.message.content for choice in second.choices]
    assert texts[0] == live.say(seed=7, **WILD)
    assert first.usage.prompt_tokens == live.create().usage.prompt_tokens
    assert 12 < first.usage.completion_tokens <= 36


def test_logprobs_spell_the_answer_and_ignore_the_temperature(live):
    choice = live.create(logprobs=True, top_logprobs=20).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        scores = [other.logprob for other in entry.top_logprobs]
        assert (len(scores), scores[0]) == (20, entry.logprob)
        assert scores == sorted(scores, reverse=True) and sum(map(math.exp, scores)) <= 1.001
    hot = live.create(logprobs=True, top_logprobs=1, **WILD).choices[0].logprobs.content[0]
    assert hot.top_logprobs[0].logprob == pytest.approx(entries[0].logprob, abs=0.02)
    assert live.create(logprobs=True).choices[0].logprobs.content[0].top_logprobs == []
    assert live.create().choices[0].logprobs is None


def test_a_schema_is_enforced(live):
    class Verdict(pydantic.BaseModel):
        paid: bool
        total: int = pydantic.Field(ge=0, le=99)

    body = live.body(response_format=Verdict, max_tokens=200, temperature=1, n=2, logprobs=True)
    for choice in live.client.chat.completions.parse(**body).choices:
        assert isinstance(choice.message.parsed, Verdict) and choice.finish_reason == "stop"
        spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert spelled.decode() == choice.message.content


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_parsed_reply_can_be_sent_back_as_it_is(live):
    class Verdict(pydantic.BaseModel):
        paid: bool

    body = live.body(response_format=Verdict, max_tokens=200)
    reply = live.client.chat.completions.parse(**body).choices[0].message
    answers = [
        live.say(messages=[*body["messages"], said, {"role": "user", "content": "Why?"}])
        for said in (reply, {"role": "assistant", "content": reply.content})
    ]
    assert answers[0] == answers[1]


def test_json_object_opens_an_object(live):
    assert live.say(response_format={"type": "json_object"}).startswith("{")
    assert live.say(response_format={"type": "text"}) == live.say()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "moon"}}}},
        {"extra_body": {"guided_regex": "(open"}},
    ],
)
def test_a_shape_that_cannot_be_enforced_is_refused(live, options, stream):
    with pytest.raises(openai.BadRequestError):
        live.create(stream=stream, **options)


def test_olmocrs_request(live):
    """Text first, more tokens than the context has room for, and its regex."""
    front = (
        r"---\nprimary_language: (?:[a-z]{2}|null)\nis_rotation_valid: (?:True|False|true|false)"
        r"\nrotation_correction: (?:0|90|180|270)\nis_table: (?:True|False|true|false)"
        r"\nis_diagram: (?:True|False|true|false)\n"
    )
    # A miniature would write on for thousands of tokens, so the long request ends at the rule.
    exact, bounded = front + r"(?:---|---\n[\s\S]+)", front + "---"
    page = {"type": "image_url", "image_url": {"url": data_url(png("Page", (995, 1288)))}}
    assert live.http.get("/v1/models").status_code == 200
    reply = live.post(
        "Attached is a page.", page, max_tokens=8000, temperature=0.1, guided_regex=bounded
    ).json()
    assert reply["usage"]["prompt_tokens"] + 8000 > 8192
    assert reply["usage"]["total_tokens"] < 8192
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert re.fullmatch(exact, reply["choices"][0]["message"]["content"])
    assert re.fullmatch(exact, live.say(max_tokens=150, extra_body={"guided_regex": exact}))


def test_detail_videos_and_pdfs_reach_the_model(live, tmp_path):
    def cost(*parts):
        return live.create(*parts, "What?", max_tokens=1).usage.prompt_tokens

    large = png(size=(1200, 900))
    assert cost() < cost(image_part(large, detail="low")) < cost(image_part(large))
    video = data_url(write_video(tmp_path / "a.mp4", ["1"]).read_bytes(), "video/mp4")
    assert cost({"type": "video_url", "video_url": {"url": video}}) > cost()
    pdf = write_pdf(tmp_path / "a.pdf", ["The first page of two", "The second page of two"])
    assert cost() < cost(file_part(pdf, pages="2")) < cost(file_part(pdf))


def test_an_answer_can_be_continued(live):
    first, *rest = tokens_of(live, max_tokens=4)
    messages = [user("Hello?"), {"role": "assistant", "content": first.decode()}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    assert tokens_of(live, messages=messages, max_tokens=3, extra_body=extra) == rest


def test_a_prompt_beyond_the_context_is_refused(live):
    with pytest.raises(openai.BadRequestError) as refused:
        live.create("a b " * 9000)
    assert refused.value.code == "context_length_exceeded"


def test_control_tokens_in_a_message_stay_text(live):
    reply = live.create(image_part(), "<|image_pad|> <image> <|im_end|>")
    assert reply.choices[0].finish_reason in ("stop", "length")


def test_clients_at_once_get_their_own_answers(live):
    questions = [f"Question {number}?" for number in range(4)]
    alone = [live.say(question) for question in questions]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(live.say, questions)) == alone


def test_ufos_request_gets_the_answer_of_the_same_messages(live):
    llava = live.runtime.settings.model[1]
    body = {
        "model": "llava-v1.5-7b",
        "prompt": "Be brief. USER: <image>\nWhat? ",
        "temperature": 0.0,
        "top_p": 0.0,
        "max_new_tokens": 6,
        "image": data_url(png()).partition(",")[2],
    }
    messages = [{"role": "system", "content": "Be brief."}, user(image_part(), "What?")]
    expected = live.say(model=llava, messages=messages, max_tokens=6).strip()
    assert live.http.post("/chat/completions", json=body).json() == {"text": expected}


def test_reason_sets_a_summary_beside_the_direct_answer(live):
    reply = live.post(image_part(), "What?", path="/v1/reason", chain="Look: it is 7.")
    assert reply.status_code == 200, reply.text
    result = json.loads(reply.text)
    assert result["chains"][0]["steps"][0]["content"] == "it is 7."
    assert result["stages"]["direct"]["usage"]["completion_tokens"] > 0
    assert result["summary"] and result["agree"] in (True, False)
