import pytest

from tests.support.api import file_part, image_part, png, refusal, user
from tests.support.files import write_pdf
from tests.support.scripted import prompt_of
from vlm_demo.core.errors import ModelError
from vlm_demo.core.messages import Message
from vlm_demo.tasks.reason.report import reason_record
from vlm_demo.tasks.reason.task import ReasonOptions, new_run


def reason(api, *parts, **options):
    return api.post(*parts or [image_part(), "How many?"], path="/v1/reason", **options)


def test_the_result_is_that_of_the_command(api, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    result = reason(api, file_part(path), "How many?", chains=2, model=None).json()
    runtime = api.runtime
    options = ReasonOptions(
        api.model, api.model, runtime.settings.chat_options, runtime.prompts, {}
    )
    question = Message("user", "How many?", runtime.files.attach_all([path]))
    run = new_run(question, options, 2)
    list(runtime.reason.advance(run, options, runtime.begin("")))
    runtime.files.store.prune(0)
    assert result == reason_record(run).data
    assert len(result["chains"]) == 2 and result["agree"] is True


def test_options_and_a_given_chain_reach_the_model(api):
    messages = [{"role": "system", "content": "Be exact."}, user(image_part(detail="low"), "Sum?")]
    result = reason(api, messages=messages, chain="Add: 2 + 2 = 5", seed=3, stream=False, n=1)
    assert result.json()["chains"][0]["steps"][0]["problems"]
    assert "Add: 2 + 2 = 4" in prompt_of(api.backend.requests[-1])
    for request in api.backend.requests:
        assert (request.detail, request.sampling.seed) == ("low", 3)
        assert prompt_of(request).startswith("[system]Be exact.")


@pytest.mark.slow
def test_a_long_pdf_is_searched_and_leaves_no_index(api, tmp_path):
    texts = [
        f"Page {n} is about the {'walrus' if n == 17 else 'weather'} today." for n in range(1, 21)
    ]
    result = reason(api, file_part(write_pdf(tmp_path / "a.pdf", texts)), "Which walrus?").json()
    assert {"file": "a.pdf", "page": 17} in result["stages"]["direct"]["pages"]
    assert list(api.runtime.settings.data_dir.glob("*/*")) == []


@pytest.mark.parametrize(
    "options",
    [
        {"stream": True},
        {"n": 2},
        {"logprobs": True},
        {"stop": "."},
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "a"},
        {"chains": 6},
        {"chains": 2, "chain": "Look: 7"},
        {"chain": "<thoughts></thoughts>"},
        {"messages": [user("One?"), user("Two?")]},
        {"messages": [{"role": "system", "content": "Hello"}]},
        {"messages": [user(image_part())]},
    ],
)
def test_what_makes_no_sense_here_is_refused(api, options):
    refusal(reason(api, **options))
    assert not api.backend.requests


@pytest.mark.parametrize("param", ["model", "summary_model"])
def test_both_models_must_be_served(api, param):
    assert refusal(reason(api, **{param: "someone/model"}), 404)["param"] == param


def test_a_failed_stage_fails_the_request(api):
    api.backend.script = lambda request: [ModelError("It broke.")]
    assert refusal(reason(api), 500)["message"] == "It broke."
