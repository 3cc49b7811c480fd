"""The Reason tab in a browser, with scripted answers."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.scripted import prompt_of

pytestmark = pytest.mark.browser
SETTINGS = {"tabs": "reason"}
CHAIN = "1. Read: The bars are $12 and $30, and $a<b$.\n2. Add: 12 + 30 = 52\nFinal answer: 52"


def script(request):
    prompt = prompt_of(request)
    if request.answer_prefix:
        return " Go on: A new ending.\nFinal answer: 42"
    if "notes" in prompt:
        return "42\nThe notes were checked." if "not 52" not in prompt else "52\nAs the notes say."
    return CHAIN if "step by step" in prompt else "It is 42."


@pytest.fixture(autouse=True)
def _scripts(models):
    for each in models.values():
        each.script = script


def summary_of(user):
    return user.log.locator(".summary .answer-text p").first


def test_a_wrong_sum_is_flagged_and_an_edit_reruns_the_summary_beside_the_old(user, model, chart):
    user.ask("Total?", chart)
    expect(user.log.locator(".mark")).to_contain_text("differ")
    expect(user.log.locator("h3")).to_have_text(["Direct answer", "Reasoning chain", "Summary"])
    user.wait_until_idle()
    direct, chain, summary = (pane.bounding_box() for pane in user.log.locator(".pane").all())
    assert direct["x"] < chain["x"] < summary["x"] and user.overflow() <= 0
    expect(user.log.locator(".step-title")).to_have_text(["1Read", "2Add"])
    expect(user.log.locator(".step").first).to_contain_text("$12 and $30")
    expect(user.log.locator(".katex-html")).to_have_text("a<b")
    expect(user.log.locator(".step .problem")).to_have_text("Arithmetic: 12 + 30 is 42, not 52.")

    user.button("Edit").last.click()
    user.log.get_by_label("Edited text").fill("12 + 30 = 42 <b>")
    user.button("Save and summarise").click()
    expect(user.log.locator(".outcome .mark")).to_contain_text("agree")
    expect(user.log.locator(".chain .problem")).to_have_count(0)
    expect(user.log.locator(".earlier")).to_contain_text("As the notes say")
    assert len(model.requests) == 4

    saved = json.loads(user.download("JSON"))
    assert saved["chains"][0]["steps"][1]["content"] == "12 + 30 = 42 <b>"
    assert (saved["agree"], saved["earlier"][0]["agree"]) == (True, False)


def test_a_step_is_deleted_and_the_chain_continued_on_two_models(user, model, models, chart):
    user.choose("reason-summariser", "second")
    user.ask("Total?", chart)
    user.button("Delete").last.click()
    expect(user.log.locator(".summary")).to_contain_text("The chain has changed")
    user.button("Continue").click()
    expect(user.log.locator(".chain .step-title")).to_have_text(["1Read", "2Go on"])
    expect(summary_of(user)).to_contain_text("42")
    expect(user.log.locator(".earlier")).to_have_count(1)
    assert (len(model.requests), len(models["second"].requests)) == (3, 2)


def test_a_chain_file_is_summarised_unless_binary_and_a_dropped_prompts_file_is_used(
    user, model, chart, tmp_path
):
    panel = user.unfold("reason-own-chain")
    panel.locator("input[type=file]").set_input_files(chart)
    expect(user.notice).to_contain_text("chart.png")
    (tmp_path / "chain.txt").write_text("<thoughts>Look: I see <image> here.</thoughts>")
    panel.locator("input[type=file]").set_input_files(tmp_path / "chain.txt")
    expect(panel.locator("textarea")).not_to_be_empty()
    user.ask("Total?", chart)
    expect(summary_of(user)).to_contain_text("42")
    expect(user.log.locator(".step")).to_contain_text("I see <image> here.")
    assert len(model.requests) == 2

    user.wait_until_idle()
    settings = user.unfold("reason-settings")
    settings.locator(".takes-drops").evaluate(
        """box => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File(["reasoner = 'Ours: {question}'"], "prompts.toml"));
            box.dispatchEvent(new DragEvent("drop", {bubbles: true, dataTransfer}));
        }"""
    )
    expect(settings.locator(".file-preview")).to_contain_text("prompts")
    user.ask("Sum?")
    expect(user.questions).to_have_text("Sum?")
    user.wait_for_answers(3)
    assert any(prompt_of(each).endswith("Ours: Sum?") for each in model.requests)


def test_a_double_click_deletes_one_step_and_a_removed_file_is_no_longer_sent(user, model, chart):
    user.ask("Total?", chart)
    user.button("Delete").first.dblclick(delay=150)
    expect(user.log.locator(".summary")).to_contain_text("The chain has changed")
    user.button("Remove").click()
    expect(user.files).not_to_contain_text("chart.png")
    user.button("Summarise again").click()
    expect(user.log.locator(".outcome .mark")).to_be_visible()
    expect(user.log.locator(".chain .step")).to_have_count(1)
    assert ["<picture>" in prompt_of(r) for r in model.requests] == [True] * 3 + [False] * 2


def test_sampled_chains_stand_side_by_side_and_every_tally_counts_those_with_no_answer(
    user, model, chart
):
    chains = iter([CHAIN, "1. Read: There are bars.\n2. Look: They are blue.", CHAIN])
    model.script = lambda request: next(chains) if script(request) == CHAIN else script(request)
    user.page.locator("#reason-chains").get_by_label("3").check()
    user.ask("Total?", chart)
    expect(user.log.locator(".tally li")).to_have_text(["52 2 of 3", "No answer stated 1 of 3"])
    expect(user.log.locator(".mark")).to_be_visible()
    user.wait_until_idle()
    assert len({draft.bounding_box()["y"] for draft in user.log.locator(".draft").all()}) == 1
    assert all("No answer stated: 1 of 3" in user.download(each) for each in ("HTML", "Markdown"))
    assert json.loads(user.download("JSON"))["unanswered"] == 1


def test_stop_ends_all_columns(user, model):
    model.script = lambda r: CHAIN[:20] + " on" * 2000 if script(r) == CHAIN else script(r)
    model.delay_s = 0.05
    user.ask("Total?")
    expect(user.log.locator(".step")).to_be_visible()
    user.button("Stop").click()
    expect(user.log.locator(".working")).to_have_count(0)
    expect(user.log.locator(".chain .facts")).to_contain_text("stopped")
    expect(user.log.locator(".summary .facts")).to_contain_text("stopped")
