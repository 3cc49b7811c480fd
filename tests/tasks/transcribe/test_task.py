import hashlib
import json
import sys
from types import SimpleNamespace

import pytest
from PIL import ImageChops, ImageOps

from tests.support.pages import reply, scan
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.core.options import ChatOptions
from vlm_demo.documents.layout.reader import LayoutReader
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.result import PageResult, TranscribeOptions, as_dolma, as_markdown

pytestmark = pytest.mark.slow

TEXT = "Ferries leave hourly"


@pytest.fixture(autouse=True)
def olmocr_prompts(monkeypatch):
    prompts = SimpleNamespace(
        build_finetuning_prompt=lambda anchor: f"anchored {anchor}",
        build_no_anchoring_yaml_prompt=lambda: "yaml",
        build_no_anchoring_v4_yaml_prompt=lambda: "v4",
    )
    monkeypatch.setitem(sys.modules, "olmocr.prompts", prompts)


@pytest.fixture
def model(transcriber):
    """A model that gives these replies in turn, and the last one ever after."""

    def make(*replies, name="olmocr-2-7b", **spec):
        backend = ScriptedBackend(
            lambda _: replies[min(len(backend.requests), len(replies)) - 1], **spec
        )
        reader = transcriber(lambda _: backend)

        def run(attachment, action=None, **options):
            options = TranscribeOptions("model", name, **options)
            events = reader.pages(attachment, options, {}, action or Action())
            return [event for event in events if isinstance(event, PageResult)]

        backend.run = run
        return backend

    return make


def picture_in(request):
    return next(part.image for part in request.turns[-1].parts if not isinstance(part, str))


def test_a_valid_reply_is_the_page_and_is_not_asked_for_twice(model, pdf):
    backend, file = model(reply("# Ferries ![a map](page_1.png)")), pdf([TEXT])
    [page] = backend.run(file)
    assert (page.markdown, page.method, page.language) == ("# Ferries a map", "model", "en")
    assert (page.fallback, page.cut_short, page.error) == (False, False, None)
    assert backend.run(file) == [page]
    assert len(backend.requests) == 1
    backend.run(file, max_tokens=99)
    assert len(backend.requests) == 2


@pytest.mark.parametrize(
    ("name", "start", "side", "tokens"),
    [
        ("olmocr-7b-0225", "[user]anchored Page dimensions: 612.0x792.0\n[54x", 1024, 3000),
        ("olmocr-7b-0825", "[user]yaml<picture>", 1288, 4500),
        ("allenai/olmOCR-2-7B-1025", "[user]v4<picture>", 1288, 8000),
        ("qwen2.5-vl-7b", "[user]<picture>The file lists", 1288, 4500),
    ],
)
def test_each_model_is_asked_as_it_was_trained(model, pdf, name, start, side, tokens):
    backend = model(reply(TEXT), name=name, context_tokens=32_768)
    backend.run(pdf([TEXT]))
    [request] = backend.requests
    assert prompt_of(request).startswith(start)
    assert (max(picture_in(request).size), request.sampling.max_tokens) == (side, tokens)


def test_without_its_package_olmocr_is_refused_by_name(model, pdf, monkeypatch):
    monkeypatch.setitem(sys.modules, "olmocr.prompts", None)
    with pytest.raises(ModelError, match=r"olmocr-2-7b needs .* --no-deps olmocr`"):
        model(reply(TEXT)).run(pdf([TEXT]))


def test_the_anchor_shrinks_to_leave_room_and_pictures_only_sends_none(model, pdf):
    backend = model(reply(TEXT), name="qwen2.5-vl-7b", context_tokens=1000)
    file = pdf([" ".join(f"word{n}" for n in range(600))])
    backend.run(file)
    backend.run(file, chat_options=ChatOptions(pictures_only=True))
    with_text, without = backend.requests
    assert with_text.sampling.max_tokens >= 500
    assert "word" in prompt_of(with_text).split("RAW_TEXT_START")[1]
    assert "RAW_TEXT" not in prompt_of(without)


def test_attempts_grow_hotter_and_then_the_layout_method_takes_over(model, pdf):
    backend = model("Sure! Here is the page.")
    [page] = backend.run(pdf([TEXT]))
    temperatures = [request.sampling.temperature for request in backend.requests]
    assert temperatures == [0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 0.9, 1.0]
    assert len({request.sampling.seed for request in backend.requests}) == 8
    assert (page.method, page.fallback, page.cut_short) == ("layout", True, False)
    assert TEXT in page.markdown
    assert "not in the form asked for (8×)" in page.notes[0]


@pytest.mark.parametrize(
    ("name", "corrections", "turn"),
    [("olmocr-2-7b", [90], 90), ("olmocr-2-7b", [90, 90], 180), ("olmocr-7b-0225", [90], 270)],
)
def test_a_rotated_page_is_turned_in_the_models_own_direction(model, pdf, name, corrections, turn):
    turned = [reply("invented", valid=False, correction=angle) for angle in corrections]
    backend = model(*turned, reply(TEXT), name=name)
    [page] = backend.run(pdf([TEXT]))
    first, last = picture_in(backend.requests[0]), picture_in(backend.requests[-1])
    assert ImageChops.difference(first.rotate(turn, expand=True), last).getbbox() is None
    assert (page.markdown, page.rotation) == (TEXT, turn)


def test_a_loop_is_stopped_early_and_flagged(model, pdf):
    backend = model(reply("and so on " * 1000), reply(TEXT))
    [page] = backend.run(pdf([TEXT]))
    assert (page.markdown, page.method) == (TEXT, "model")
    assert "loop" in page.notes[0]
    assert page.completion_tokens < 200


def test_identical_rows_that_are_on_the_page_survive(model, pdf):
    rows = "\n".join(["Bolt M8 zinc plated 0.40"] * 30)
    [page] = model(reply(rows)).run(pdf([rows]))
    assert (page.markdown, page.method, page.notes) == (rows, "model", ())


def test_replies_that_reach_the_cap_are_marked_cut_short(model, pdf):
    [page] = model(reply(" ".join(map(str, range(99))))).run(pdf([TEXT]), max_tokens=30)
    assert (page.cut_short, page.fallback, page.method) == (True, True, "layout")
    assert "cut short" in page.notes[0]


def test_an_empty_reply_does_not_pass_for_a_page_with_ink(model, pdf):
    [page] = model(reply("")).run(pdf([TEXT]))
    assert (page.fallback, page.blank, TEXT in page.markdown) == (True, False, True)


def test_a_blank_scan_never_reaches_the_model(model, user_files, tmp_path):
    ImageOps.mirror(scan(ink="#ddd5bd", paper="#e8e0c8")).save(tmp_path / "back.jpg")
    backend = model(reply("A passage from another book"))
    [page] = backend.run(user_files.attach(tmp_path / "back.jpg", "back.jpg"))
    assert (page.markdown, page.blank, page.error, backend.requests) == ("", True, None, [])


@pytest.mark.parametrize(("text", "method"), [(TEXT, "model"), ("A page about boats.", "layout")])
def test_a_small_model_has_the_header_written_for_it_and_is_checked(model, pdf, text, method):
    backend = model(text, name="smolvlm-500m")
    [page] = backend.run(pdf([TEXT]))
    assert [bool(request.answer_prefix) for request in backend.requests[:3]] == [False, False, True]
    assert (page.method, TEXT in page.markdown) == (method, True)


def test_a_model_error_costs_no_page_and_is_tried_again_next_time(model, pdf):
    failure = [ModelError("Out of memory.")]
    backend, file = model(failure, failure, reply("Two"), reply("One")), pdf([TEXT, "Two"])
    first, second = backend.run(file)
    assert (first.fallback, first.finished, first.notes[-1]) == (True, False, "Out of memory.")
    assert [page.markdown for page in backend.run(file)] == ["One", second.markdown]


def test_a_bad_page_is_reported_and_the_next_is_read(model, pdf, monkeypatch):
    def read(self, media, page):
        raise InputError(f"Page {page} crashed the PDF reader.")

    monkeypatch.setattr(LayoutReader, "read", read)
    first, second = model(*["no"] * 8, reply("Two")).run(pdf([TEXT, "Two"]))
    assert (first.error, second.markdown) == ("Page 1 crashed the PDF reader.", "Two")


def test_stop_ends_the_page_without_a_fallback(model, pdf):
    backend, action = model(), Action()
    backend.script = lambda _: action.cancel() or reply(TEXT)
    assert backend.run(pdf([TEXT, "Two"]), action) == []
    assert len(backend.requests) == 1


@pytest.mark.parametrize(
    ("choice", "name", "method", "reason"),
    [
        ("auto", None, "auto", "granite-docling-258m for formulas"),
        ("auto", "smolvlm-500m", "auto", "drops tables"),
        ("auto", "lab/unknown", "auto", "not known"),
        ("auto", "lab/granite-docling-tuned", "docling", "docling-tuned reads"),
        ("docling", "olmocr-2-7b", "docling", "granite-docling-258m reads"),
        ("auto", "olmocr-2-7b", "model", "olmocr-2-7b"),
        ("auto", "qwen3-vl-2b", "model", "qwen3-vl-2b"),
        ("model", "llava-1.5-7b", "model", "repeats itself; olmOCR"),
        ("layout", "olmocr-2-7b", "layout", "no language model"),
    ],
)
def test_the_method_is_chosen_without_opening_a_model(transcriber, choice, name, method, reason):
    found = transcriber().choose(choice, name)
    assert found.method == method
    assert reason in found.why


def test_dolma_spans_cover_the_text_and_markdown_holds_nothing_else():
    pages = [
        PageResult(2, "Café", "model", language="fr", completion_tokens=7),
        PageResult(3, blank=True),
        PageResult(5, "Two\u2028lines", fallback=True, notes=("A note.",)),
    ]
    [line] = as_dolma("a.pdf", pages).splitlines()
    document = json.loads(line)
    assert document["text"] == "Café\nTwo\u2028lines"
    assert document["id"] == hashlib.sha1(document["text"].encode()).hexdigest()
    assert document["attributes"]["pdf_page_numbers"] == [[0, 5, 2], [5, 5, 3], [5, 14, 5]]
    assert document["attributes"]["method"] == ["model", "layout", "layout"]
    assert document["metadata"]["total-fallback-pages"] == 1
    assert document["metadata"]["total-output-tokens"] == 7
    assert as_markdown(pages) == "Café\n\nTwo\u2028lines\n"


def test_pages_are_not_reused_once_an_adapter_given_as_the_model_is_retrained(transcriber):
    def fingerprint(weights):
        return transcriber(adapter=weights).fingerprint(TranscribeOptions("model", "me/lora"))

    assert fingerprint("first") == fingerprint("first") != fingerprint("second")
