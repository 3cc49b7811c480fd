import re
from dataclasses import replace

import pytest

import vlm_demo
from tests.support.files import write_pdf
from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import ModelError, TooLongError
from vlm_demo.core.events import Status, Text
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.prompt.planning import Framing, Planner
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Action, result_of

SUMMARISE, LIST = "Summarise this", "List every vessel"
FILLER = "\n".join(["the harbour log goes on as it did on every day before"] * 12)
PAGES = [f"The vessel Heron{n + 100} docked at pier {n + 500}.\n{FILLER}" for n in range(1, 13)]


def vessels(request):
    return re.findall(r"Heron\d+", prompt_of(request))


def summary(request):
    name = vessels(request)[0]
    said = f"The vessel {name} docked at pier {int(name[5:]) + 400}."
    is_final = prompt_of(request).endswith(SUMMARISE)
    return f"{said} At pier 512 Heron112 docked." if is_final else said


@pytest.fixture
def ask(user_files, pdf):
    def run(question, script, files=None, options=None, each=None, on_cpu=True, **limits):
        backend = ScriptedBackend(script, context_tokens=600 if on_cpu else 3000)
        planner = Planner(user_files, 8, spares_pages=lambda: on_cpu)
        chat, action = ChatTask(lambda name: backend, planner, Limits(**limits)), Action()
        messages = [Message("user", question, files or (pdf(PAGES),))]
        reply = Reply("m")
        try:
            for event in chat.answer("m", messages, options or ChatOptions(), {}, action):
                reply.apply(event)
                if each:
                    each(event, action)
        except ModelError as error:
            reply.apply(error)
        return reply, backend

    return run


def test_a_summary_reads_every_page_and_cites_them(ask):
    statuses = []
    reply, backend = ask(
        SUMMARISE, summary, each=lambda e, _: isinstance(e, Status) and statuses.append(e.text)
    )
    shown = {name for request in backend.requests for name in vessels(request)}
    assert shown == {f"Heron{n}" for n in range(101, 113)}
    assert all(backend.prepare(request).prompt_tokens <= 450 for request in backend.requests)
    assert [page.page for page in reply.pages] == list(range(1, 13))
    assert reply.text.startswith("- The vessel Heron101 docked at pier 501. (pp. 1–2)\n")
    assert reply.text.endswith("–12)\n\nAt pier 512 Heron112 docked. (p. 12)")
    assert "Reading pages 7–8 of report.pdf (50% done)" in statuses
    assert reply.done.finish_reason == "stop"
    assert reply.done.usage.completion_tokens == 7 * len(backend.requests) + 5
    assert (reply.verdict.confidence, reply.verdict.evidence[0].page) == ("high", 1)
    assert "Heron101" in reply.verdict.evidence[0].text


def test_a_sentence_with_a_number_that_its_page_lacks_gets_no_citation(ask, pdf):
    said = "The vessel Heron102 docked at pier 502. The vessel Heron101 docked at pier 77."
    reply, backend = ask(SUMMARISE, lambda request: said, (pdf(PAGES[:2]),))
    assert reply.text == said.replace("502.", "502. (p. 2)")
    assert (len(backend.requests), reply.verdict.confidence) == (1, "low")


def test_a_list_has_each_item_once_with_its_page_and_none_that_is_invented(ask, pdf):
    def listing(request):
        return "\n".join(
            f"{n}. {name}" for n, name in enumerate([*vessels(request), "Nautilus"], 1)
        )

    files = pdf(PAGES[:3]), pdf([PAGES[0], PAGES[11]], "more.pdf")
    reply, _ = ask(LIST, listing, files)
    assert reply.text == (
        "- Heron101 (report.pdf, p. 1)\n- Heron102 (report.pdf, p. 2)\n"
        "- Heron103 (report.pdf, p. 3)\n- Heron112 (more.pdf, p. 2)\n\n"
        "4 found on pages 1–3 of report.pdf and pages 1–2 of more.pdf, not counting repeats."
    )
    assert "Nautilus" in reply.notes[-1]


def test_a_model_that_repeats_itself_is_moved_on(ask):
    reply, _ = ask(LIST, lambda request: f"{vessels(request)[0]}\n" * 400)
    assert reply.text.endswith("6 found on pages 1–12 of report.pdf.")
    assert reply.done.usage.completion_tokens < 60
    assert reply.done.finish_reason == "stop"


def test_a_page_too_long_for_one_prompt_is_read_in_parts(ask, pdf):
    lines = [f"Heron{n} " + "a " * 20 for n in range(200, 240)]
    reply, _ = ask(LIST, lambda r: "\n".join(vessels(r)), (pdf(["\n".join(lines), "The end"]),))
    assert reply.text.endswith("- Heron239 (p. 1)\n\n40 found on pages 1–2 of report.pdf.")


@pytest.mark.parametrize("question", [SUMMARISE, LIST])
def test_the_answer_says_what_was_read_when_time_runs_out(ask, question):
    reply, _ = ask(question, summary, reading_minutes=1e-9)
    assert "This covers only pages 1–2 of report.pdf (2 of 12 pages), because the" in reply.text
    assert [page.page for page in reply.pages] == [1, 2]
    assert (reply.done.finish_reason, reply.verdict.confidence) == ("length", "low")


def test_a_list_that_meets_the_length_limit_says_where(ask, pdf):
    options = ChatOptions(Sampling(max_tokens=2))
    reply, _ = ask(LIST, lambda request: "Heron101\nHeron102\nHer", (pdf(PAGES[:2]),), options)
    assert reply.text.endswith("pages 1–2 of report.pdf met the answer's length limit.")


def test_stop_keeps_what_was_found_and_asks_no_more(ask):
    def stop(event, action):
        if isinstance(event, Text):
            action.cancel()

    reply, backend = ask(SUMMARISE, summary, each=stop)
    assert reply.text.endswith("pages 1–2 of report.pdf (2 of 12 pages), because it was stopped.")
    assert (len(backend.requests), reply.done.finish_reason) == (1, "cancelled")
    assert reply.verdict is None


def test_a_failure_keeps_what_was_found(ask):
    def failing(request):
        return [ModelError("Out of time.")] if "Heron105" in vessels(request) else summary(request)

    reply, _ = ask(LIST, failing)
    assert reply.text.endswith("(4 of 12 pages), because the model failed.")
    assert str(reply.error) == "Out of time."


def test_a_section_that_a_server_refuses_is_halved(ask):
    def narrow(request):
        return [TooLongError("Too long.")] if len(vessels(request)) > 1 else vessels(request)[0]

    assert ask(LIST, narrow)[0].text.endswith("12 found on pages 1–12 of report.pdf.")


def test_each_half_of_a_refused_section_has_its_own_paragraph_and_length_limit(ask, pdf):
    def narrow(request):
        if len(names := vessels(request)) > 1:
            return [TooLongError("Too long.")]
        return f"The vessel {names[0]} docked" + " today" * (names == ["Heron101"])

    files, options = (pdf(PAGES[:2]),), ChatOptions(Sampling(max_tokens=4))
    assert "(p. 1)\n\nThe vessel Heron102" in ask(SUMMARISE, narrow, files, options)[0].text
    assert "The list for page 1 of report.pdf met" in ask(LIST, narrow, files, options)[0].text


def test_pictures_only_sends_no_text_and_picked_pages_bound_the_reading(ask, pdf):
    options = replace(ChatOptions(), pictures_only=True)
    reply, backend = ask(LIST, lambda request: "A ferry", (pdf(PAGES, pages="3-8"),), options)
    prompts = "".join(map(prompt_of, backend.requests))
    assert (prompts.count("<picture>"), "Heron" in prompts) == (6, False)
    assert (
        reply.text
        == "- A ferry (pp. 3–6)\n\n1 found on pages 3–8 of report.pdf, not counting repeats."
    )


def test_where_pictures_are_cheap_a_list_sees_them_beside_the_text(ask):
    _, backend = ask(LIST, lambda request: "None.", on_cpu=False)
    prompts = "".join(map(prompt_of, backend.requests))
    assert (prompts.count("<picture>"), prompts.count("Heron")) == (12, 12)


def test_items_that_the_pages_repeat_or_that_look_alike_are_all_listed(ask, pdf):
    lines = [*["Heron101"] * 5, "Annex A", "Annex I", "IT", "Heron102"]
    files = (pdf(["\n".join(lines), "The end"]),)
    reply, _ = ask(LIST, lambda request: "\n".join(lines), files)
    assert re.findall(r"- (.*) \(p. 1\)", reply.text) == lines[4:]


def test_a_large_models_thoughts_and_remarks_are_no_items(ask):
    def chatty(request):
        items = "These are named:\nHeron101" if "Heron101" in vessels(request) else "None here."
        return f"<think>Let me see.\nA ferry?\n</think>\n{items}"

    reply, _ = ask(LIST, chatty, on_cpu=False)
    assert reply.text == "- Heron101 (p. 1)\n\n1 found on pages 1–12 of report.pdf."


def test_a_model_that_thinks_first_gets_room_for_it(ask):
    reply, _ = ask(SUMMARISE, lambda request: f"<think>{'hm ' * 90}</think>{summary(request)}")
    assert reply.text.startswith("- The vessel Heron101 docked at pier 501. (pp. 1–2)\n")
    assert reply.verdict.confidence == "high"


def test_a_large_model_gets_a_short_document_at_once_and_a_long_ones_notes_in_full(ask, pdf):
    _, backend = ask(SUMMARISE, summary, (pdf(PAGES[:8], "short.pdf"),), on_cpu=False)
    assert (len(backend.requests), backend.last_prompt.count("<picture>")) == (1, 8)
    assert "[Page 8]" in backend.last_prompt

    def noting(request):
        return ", ".join(vessels(request)[: None if "notes" in prompt_of(request) else 1])

    files = (pdf([page + FILLER for page in PAGES]),)
    reply, backend = ask(SUMMARISE, noting, files, on_cpu=False)
    assert (len(vessels(backend.requests[-1])), reply.text.count("- Heron")) == (12, 2)


def test_pages_that_the_model_is_silent_on_are_not_said_to_be_covered(ask):
    reply, _ = ask(SUMMARISE, lambda r: "" if "Heron112" in vessels(r) else summary(r))
    assert "(10 of 12 pages), because the model wrote nothing about the rest." in reply.text
    assert reply.verdict.confidence == "low"


def test_half_a_page_is_not_said_to_be_covered(ask, pdf):
    def stop(event, action):
        if isinstance(event, Status) and re.search(r"page 2 .*\([4-9]\d%", event.text):
            action.cancel()

    files = (pdf(["Heron101", "\n".join([FILLER] * 4)]),)
    reply, _ = ask(LIST, lambda request: "Heron101", files, each=stop)
    assert "only pages 1–2 of report.pdf (1 of 2 pages), because it was stopped" in reply.text


def test_max_tokens_bounds_a_summary(ask):
    reply, backend = ask(SUMMARISE, lambda r: "word " * 99, None, ChatOptions(Sampling(20)))
    assert (reply.text.count("word"), backend.requests[-1].sampling.max_tokens) == (10, 10)
    assert [each.page for each in reply.verdict.evidence] == [1]


def test_a_sweep_gives_way_to_a_peer_with_less_room_and_names_older_files(user_files, pdf):
    chat = ChatTask(lambda name: ScriptedBackend(), Planner(user_files, 8), Limits())
    old, new = pdf(PAGES[:2], "old.pdf"), pdf(PAGES[2:5], "new.pdf")
    messages = [Message("user", "Hi", (old,)), Message("assistant", "Hi")]
    messages.append(Message("user", SUMMARISE, (new,)))
    asked = "m", messages, ChatOptions(), {}, Action()
    assert "Left out old.pdf" in result_of(chat.plan(*asked)).notes[0]
    only = frozenset({(new.digest, 1)})
    assert result_of(chat.plan(*asked, Framing(only=only))).pages == only


def test_an_answer_with_a_schema_stays_one_request(ask):
    options = ChatOptions(Sampling(json_schema='{"type": "string"}'))
    reply, backend = ask(SUMMARISE, lambda request: '"Ships"', options=options)
    assert (reply.text, len(backend.requests)) == ('"Ships"', 1)


@pytest.mark.parametrize("architecture", ["qwen2_vl", "llava"])
def test_a_miniature_model_reads_pages_as_pictures(architecture, tmp_path):
    write_pdf(tmp_path / "log.pdf", PAGES[:5])
    with vlm_demo.Chat(
        miniature(architecture), max_tokens=4, pictures_only=True, detail="low"
    ) as chat:
        answer = chat.ask(SUMMARISE, tmp_path / "log.pdf")
    assert [page.page for page in answer.pages] == [1, 2, 3, 4, 5]
    assert "(pp. 1–5)" in answer.text


@pytest.mark.real
def test_real_weights_list_what_is_on_far_pages(tmp_path):
    texts = ["The ship Northern Heron came in March.", "It rained.", "The ship Blue Petrel left."]
    write_pdf(tmp_path / "log.pdf", texts)
    with vlm_demo.Chat("smolvlm-500m", device="cpu", max_tokens=24) as chat:
        answer = chat.ask("List every ship named in this log", tmp_path / "log.pdf")
    assert re.search(r"Northern Heron.* \(p\. 1\)\n.*Blue Petrel.* \(p\. 3\)", answer.text)
