"""Long PDFs and typed fields, through the official client."""

from dataclasses import replace

import openai
import pytest

from tests.api.test_connections import sent
from tests.support.api import file_part, image_part, refusal, user, wait_until
from tests.support.files import write_pdf
from vlm_demo.api import replies
from vlm_demo.core.errors import BusyError, TooLongError

QUESTION = "What did the new lighthouse cost?"
FACT = "The new lighthouse was finished in spring and cost 48,500 euros."
EXTRACT = "/v1/extract"


def minutes(path, count):
    pages = [f"Minutes of meeting {n + 1}. The committee talked about roads." for n in range(count)]
    pages[-3] = FACT
    return write_pdf(path, pages)


@pytest.fixture(scope="module")
def long_pdf(tmp_path_factory):
    return minutes(tmp_path_factory.mktemp("pdf") / "long.pdf", 75)


@pytest.fixture(scope="module")
def short_pdf(tmp_path_factory):
    return minutes(tmp_path_factory.mktemp("pdf") / "short.pdf", 9)


@pytest.fixture
def api(api):
    api.backend.script = lambda _: "48,500 euros"
    return api


def full(request):
    raise BusyError("The queue is full.")


def leftovers(api):
    return list(api.runtime.settings.data_dir.glob("*/*"))


@pytest.mark.parametrize("pages", ["auto", None])
def test_a_pdf_of_75_pages_is_searched_and_the_reply_says_where(api, long_pdf, pages):
    api.backend.spec = replace(api.backend.spec, context_tokens=1200)
    reply = api.create(file_part(long_pdf, pages=pages), QUESTION, temperature=0.5, stop="zz")
    assert reply.choices[0].message.content == "48,500 euros"
    assert {"file": "long.pdf", "page": 73} in reply.pages and len(reply.pages) <= 8
    best = reply.evidence[0]
    assert (best["file"], best["page"]) == ("long.pdf", 73) and "48,500" in best["text"]
    left, top, right, bottom = best["box"]
    assert 0 < left < right < 1 and 0 < top < bottom < 0.6
    assert reply.confidence in ("high", "low") and reply.reasons
    sampling = api.backend.requests[0].sampling
    assert (sampling.temperature, sampling.stop) == (0.5, ("zz",))
    assert leftovers(api) == []


def test_a_stream_ends_each_choice_with_its_sources(api, short_pdf):
    options = {"stream": True, "n": 2, "seed": 1, "stream_options": {"include_usage": True}}
    *chunks, last = api.create(file_part(short_pdf, pages="auto"), QUESTION, **options)
    for index in range(2):
        *own, end = (chunk for chunk in chunks if chunk.choices[0].index == index)
        assert "".join(chunk.choices[0].delta.content for chunk in own) == "48,500 euros"
        assert end.choices[0].finish_reason == "stop"
        assert end.evidence[0]["page"] == 7 and end.confidence and end.pages
    assert len({request.sampling.seed for request in api.backend.requests}) == 2
    assert last.usage.completion_tokens == 4


def test_a_pdf_that_fits_goes_verbatim_and_is_checked_but_a_picture_is_not(api, short_pdf):
    reply = api.create(file_part(short_pdf), QUESTION)
    assert api.backend.last_prompt.count("<picture>") == len(reply.pages) == 9
    assert reply.evidence[0]["page"] == 7
    assert api.create(image_part(), QUESTION).model_extra == {}


def test_pages_are_also_chosen_past_a_limit_on_pictures(api, short_pdf, monkeypatch):
    def script(request):
        is_whole = api.backend.last_prompt.count("<picture>") == 9
        return [TooLongError("At most 8 images.")] if is_whole else "48,500"

    api.backend.script = script
    assert api.create(file_part(short_pdf), QUESTION).evidence[0]["page"] == 7
    assert len(api.backend.requests) == 2
    monkeypatch.setattr("vlm_demo.api.chat.PHOTO_PIXELS", 100_000)
    assert api.create(file_part(short_pdf), QUESTION).evidence[0]["page"] == 7
    assert len(api.backend.requests) == 3


def test_a_searched_conversation_loses_no_message(api, short_pdf):
    pdf, system = file_part(short_pdf, pages="auto"), {"role": "system", "content": "Be brief."}
    answered = {"role": "assistant", "content": "Much."}
    api.create(messages=[system, user("Read this."), user(pdf, QUESTION), answered, user("Why?")])
    prompt = api.backend.last_prompt
    assert all(text in prompt for text in ("Be brief.", "Read this.", QUESTION, "Much.", "Why?"))
    reply = api.create(messages=[{"role": "system", "content": QUESTION}, user(pdf)])
    assert reply.evidence[0]["page"] == 7
    assert refusal(api.post(messages=[user(pdf, QUESTION), answered]))["param"] == "messages"
    assert "empty" in refusal(api.post(pdf, stream=True))["message"]
    assert leftovers(api) == []


def test_a_searched_stream_is_refused_by_status_and_ends_with_its_client(
    api, short_pdf, monkeypatch
):
    monkeypatch.setattr("vlm_demo.api.answers._VERDICT_S", 600)
    api.backend.delay_s, parts = 60, (file_part(short_pdf, pages="auto"), QUESTION)
    api.create(*parts, stream=True).close()
    wait_until(lambda: api.backend.streams[0].cancelled.is_set() and not leftovers(api))
    api.backend.script = full
    with pytest.raises(openai.RateLimitError):
        api.create(*parts, stream=True)


def test_a_miniature_answers_about_a_long_pdf(live, short_pdf):
    for model in live.runtime.settings.model:
        reply = live.create(file_part(short_pdf, pages="auto"), QUESTION, model=model)
        assert 7 in [used["page"] for used in reply.pages]
        assert reply.confidence == "low" and reply.usage.completion_tokens


def test_a_summary_covers_every_page(api, short_pdf):
    api.backend.script = lambda _: "The lighthouse was finished in spring."
    reply = api.create(file_part(short_pdf, pages="auto"), "Summarise this", logprobs=True)
    assert [used["page"] for used in reply.pages] == [*range(1, 10)]
    assert "(p. 7)" in reply.choices[0].message.content and reply.evidence[0]["page"] == 7


def test_fields_come_with_their_sources(api, tmp_path):
    api.backend.script = lambda _: '{"issued.date": "25 March 2021"}'
    pdf = file_part(write_pdf(tmp_path / "a.pdf", ["Date: 25 March 2021\nTotal: 1,250.50"]))
    when = {"type": "object", "properties": {"date": {"type": "string", "format": "date"}}}
    options = {"schema": {"properties": {"issued": when}}, "max_tokens": 99}
    response = api.post(pdf, "It is a bill.", path=EXTRACT, **options)
    reply = replies.ExtractReply.model_validate(response.json())
    assert reply.values == {"issued": {"date": "2021-03-25"}}
    detail = reply.details["issued.date"]
    assert (detail.text, detail.page, len(detail.box)) == ("25 March 2021", 1, 4)
    (request,) = api.backend.requests
    assert request.sampling.max_tokens == 99 and request.owner == "api:127.0.0.1"
    assert "It is a bill." in api.backend.last_prompt and leftovers(api) == []


def test_a_request_for_fields_keeps_to_the_queue_and_ends_with_its_client(api, short_pdf):
    api.backend.delay_s, part = 60, file_part(short_pdf, pages="1")
    with sent(api, api.body(part, fields="total"), EXTRACT):
        wait_until(lambda: api.backend.streams)
    wait_until(lambda: api.backend.streams[0].cancelled.is_set() and not leftovers(api))
    api.backend.script = full
    refusal(api.post(part, path=EXTRACT, fields="total"), 429)


@pytest.mark.parametrize(
    ("parts", "options", "param"),
    [
        ([image_part()], {}, "fields"),
        ([image_part()], {"fields": "a", "schema": {}}, "fields"),
        ([image_part()], {"fields": "a:colour"}, "fields"),
        ([image_part()], {"schema": {"properties": {"a": {"$ref": "#/nothing"}}}}, "schema"),
        (["No file."], {"fields": "a"}, "messages"),
    ],
)
def test_a_bad_request_for_fields_names_its_fault(api, parts, options, param):
    assert refusal(api.post(*parts, path=EXTRACT, **options))["param"] == param
