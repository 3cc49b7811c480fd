from dataclasses import replace

import pytest

from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.documents import Documents
from vlm_demo.prompt.planning import Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason import revisions
from vlm_demo.tasks.reason.chain import Step
from vlm_demo.tasks.reason.prompts import Prompts, read_prompts
from vlm_demo.tasks.reason.report import run_json
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.streams import Action

OPTIONS = ReasonOptions("reasoner", "summariser", ChatOptions(), Prompts(), {})
CHAIN = "1. Read: 12 and 30.\n2. Add: 12 + 30 = 52\nFinal answer: 52"


class Pair:
    def __init__(self, files, question):
        self.question, self.billions, self.action = question, 7.0, Action()
        self.reasoner = ScriptedBackend(lambda r: CHAIN if "step" in prompt_of(r) else "It is 42.")
        self.summariser = ScriptedBackend(lambda _: "42\nThe sum in the notes was wrong.")
        chat = ChatTask(lambda name: getattr(self, name), Planner(files, 8), Limits())
        self.task = ReasonTask(chat, lambda _: self.billions)

    def finish(self, run=None, options=OPTIONS, **new):
        run = run or new_run(self.question, options, **new)
        list(self.task.advance(run, options, self.action))
        return run

    @property
    def summary_prompt(self):
        return prompt_of(self.summariser.requests[-1])


@pytest.fixture
def pair(user_files, picture, monkeypatch):
    monkeypatch.setattr(Documents, "words", lambda *_: [])
    return Pair(user_files, Message("user", "Total of {chain}?", (picture(),)))


def test_every_stage_sees_the_picture_first_and_the_summariser_is_told_of_a_wrong_sum(pair):
    report = run_json(pair.finish())
    assert (report["direct"], report["answer"], report["agree"]) == ("It is 42.", "42", True)
    assert report["chains"][0]["answer"] == "52"
    assert report["chains"][0]["steps"][1] == {
        "title": "Add",
        "content": "12 + 30 = 52",
        "problems": ["12 + 30 is 42, not 52."],
    }
    prompts = [prompt_of(r) for r in pair.reasoner.requests + pair.summariser.requests]
    assert "[user]<picture>Total of {chain}?" in prompts
    assert all(p.startswith("[user]<picture>") and "Total of {chain}?" in p for p in prompts)
    assert "12 + 30 is 42, not 52." in pair.summary_prompt
    assert pair.summary_prompt.count("52") == 1


def test_a_small_model_has_each_step_started_for_it_and_one_is_the_summarys_reason(pair):
    pair.billions = 0.5
    pair.reasoner.script = lambda r: (
        " 3.5." if r.answer_prefix.endswith(":") else " a bar of 3.5. Too much.\nNext: never"
    )
    pair.summariser.script = lambda _: " 3.5."
    run = pair.finish()
    assert run.chains[0].steps == (
        Step("Look", "The picture shows a bar of 3.5."),
        Step("Read the values", "According to the picture, a bar of 3.5."),
        Step("Conclude", "Therefore, the answer is 3.5."),
    )
    assert run.summary.text == "3.5\n\nAccording to the picture, a bar of 3.5."
    assert run.drafts[0].reply.done.finish_reason == "stop"


def test_a_started_step_shows_where_it_was_cut(pair):
    pair.billions = 0.5
    pair.reasoner.script = lambda r: " on" * 200 * r.answer_prefix.endswith("picture,")
    (cut,) = pair.finish().drafts[0].chain.steps
    assert cut.content.endswith("on on…")


def test_sampled_chains_differ_in_seed_and_the_summary_weighs_them_all(pair):
    pair.reasoner.script = lambda r: (
        f"Look: seed {r.sampling.seed}\nFinal answer: {r.sampling.seed == 2}"
    )
    run = pair.finish(chains=3)
    assert run.votes == [("False", 2), ("True", 1)]
    assert all(f"seed {seed}" in pair.summary_prompt for seed in (None, 1, 2))
    assert "False (2 of 3); True (1 of 3)" in pair.summary_prompt


def test_continuing_keeps_the_earlier_steps_and_leaves_the_old_run_alone(pair):
    first, place = pair.finish(), revisions.Place(0, 0)
    pair.reasoner.script = lambda _: " Add: 13 + 30 = 43\nFinal answer: 43"
    second = pair.finish(
        revisions.continued(revisions.edited(first, place, "13 and 30."), place, OPTIONS)
    )
    assert pair.reasoner.requests[-1].answer_prefix == "1. Read: 13 and 30.\n2."
    assert second.drafts[0].chain.steps == (Step("Read", "13 and 30."), Step("Add", "13 + 30 = 43"))
    assert (first.drafts[0].chain.answer, second.drafts[0].chain.answer) == ("52", "43")
    assert second.direct is first.direct


@pytest.mark.parametrize(("continues", "billions"), [(False, 0.5), (False, None), (True, None)])
def test_a_server_or_a_model_of_unknown_size_is_asked_for_its_steps(pair, continues, billions):
    pair.billions = billions
    for backend in (pair.reasoner, pair.summariser):
        backend.spec = replace(backend.spec, continues=continues)
    run = pair.finish()
    assert [step.title for step in run.chains[0].steps] == ["Read", "Add"]
    assert (run.answer, run.agree) == ("42", True)
    assert not any(r.answer_prefix for r in pair.reasoner.requests + pair.summariser.requests)


@pytest.mark.parametrize("repeated", ["", "1. Read: 12 and 30.\n"])
def test_a_server_is_shown_the_kept_steps_in_the_prompt(pair, repeated):
    pair.reasoner.spec = replace(pair.reasoner.spec, continues=False)
    first = pair.finish()
    pair.reasoner.script = lambda _: f"{repeated}2. Add: 12 + 30 = 42\nFinal answer: 42"
    second = pair.finish(revisions.continued(first, revisions.Place(0, 0), OPTIONS))
    request = pair.reasoner.requests[-1]
    assert "1. Read: 12 and 30." in prompt_of(request) and not request.answer_prefix
    assert second.chains[0].steps == (Step("Read", "12 and 30."), Step("Add", "12 + 30 = 42"))


def test_a_deleted_step_takes_the_chains_old_answer_with_it(pair):
    run = revisions.deleted(pair.finish(), revisions.Place(0, 1))
    assert (run.summary, run.agree) == (None, None)
    pair.finish(revisions.summarised(run, OPTIONS))
    assert "52" not in pair.summary_prompt


def test_a_trained_pair_gets_its_own_prompts_and_its_own_opening_tag(pair, tmp_path):
    file = tmp_path / "p.toml"
    file.write_text(
        "reasoner = '{question} steps'\nsummarizer = 'Judge. Q: {pictures}{question} R: {chain}'"
    )
    options, pair.billions = replace(OPTIONS, prompts=read_prompts(file, "p.toml", 1000)), 0.5
    pair.reasoner.script = lambda _: "<thoughts>Look: a\nThen: b</thoughts>"
    run = pair.finish(options=options)
    assert pair.summary_prompt == "[user]Judge. Q: <picture>Total of {chain}? R: Look: a\nThen: b"
    pair.finish(revisions.continued(run, revisions.Place(0, 0), options), options)
    assert pair.reasoner.requests[-1].answer_prefix == "<thoughts>Look: a\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Think hard", "not valid TOML"),
        ("reasonr = '{question}'", "must set reasoner"),
        (r'reasoner = "{question} Use \boxed{}"', "read as an escape"),
        ("reasoner = 3", "must be a text"),
        ("summariser = '{question}'", "needs the placeholder {chain}"),
        ("reasoner = '<image> {question}'", "{pictures}"),
    ],
)
def test_a_bad_prompt_file_is_explained(tmp_path, text, cause):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InputError, match=f"p.toml.*{cause}"):
        read_prompts(tmp_path / "p.toml", "p.toml", 1000)


def test_a_chain_that_fails_halfway_is_kept_and_summarised(pair):
    pair.reasoner.script = lambda _: ["1. Read: 12 and", ModelError("Out of memory.")]
    run = pair.finish()
    assert run.drafts[0].chain.steps == (Step("Read", "12 and"),)
    assert "12 and" in pair.summary_prompt
    assert run.agree is None


def test_a_wrong_sum_in_the_chains_answer_is_reported_too(pair):
    (chain,) = run_json(pair.finish(given="<think>12, 30</think>It is 12 + 30 = 52."))["chains"]
    assert chain["answer_problems"] == ["12 + 30 is 42, not 52."]


def test_with_no_chain_there_is_no_summary(pair):
    pair.reasoner.script = lambda _: [ModelError("Out of memory.")]
    assert "no chain" in str(pair.finish().summary.error)
    assert pair.summariser.requests == []


def test_a_chain_too_long_for_the_summariser_is_named_as_the_cause(pair):
    run = pair.finish(given="word " * 5000)
    assert isinstance(run.summary.error, InputError)
    assert "The chain (24,999 characters)" in str(run.summary.error)


@pytest.mark.parametrize("billions", [0.5, 7])
def test_stop_ends_every_column(pair, billions):
    pair.billions, pair.reasoner.delay_s = billions, 0.02
    pair.reasoner.script = lambda _: "word " * 400
    run = new_run(pair.question, OPTIONS, chains=2)
    for _ in pair.task.advance(run, OPTIONS, pair.action):
        if len(pair.reasoner.streams) >= 3 and run.direct.text:
            pair.action.cancel()
    assert [reply.done.finish_reason for reply in run.replies] == ["cancelled"] * 4
    assert all(stream.cancelled.is_set() for stream in pair.reasoner.streams)
    assert pair.summariser.requests == []
