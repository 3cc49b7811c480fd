import json
import re
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw

from tests.support.engine import Engine, assert_same
from tests.support.generation import family_of, new_family, picture, request, run, user
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.local import sampler as constraints
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.backends.local.sampler import Constraint
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Text
from vlm_demo.core.settings import Settings

pytestmark = pytest.mark.slow  # each new grammar is tried in a process

# Byte-level BPE and SentencePiece, each with a template that puts a space before the answer or not.
each_vocabulary = pytest.mark.parametrize("architecture", ["qwen3_vl", "smolvlm", "llava"])


def object_of(**fields):
    closed = {"required": list(fields), "additionalProperties": False}
    return json.dumps({"type": "object", "properties": fields, **closed})


INVOICE = object_of(
    vendor={"type": "string", "maxLength": 5},
    currency={"enum": ["€", "円"]},
    total={"type": "integer", "minimum": 10, "maximum": 99},
)
YES_OR_NO = "(?:True|False|true|false)"
OLMOCR_PAGE = (
    rf"---\nprimary_language: (?:[a-z]{{2}}|null)\nis_rotation_valid: {YES_OR_NO}\n"
    rf"rotation_correction: (?:0|90|180|270)\nis_table: {YES_OR_NO}\nis_diagram: {YES_OR_NO}\n"
    r"(?:---|---\n[\s\S]+)"
)


def ask(prefix="", max_tokens=400, **sampling):
    return replace(request(user("Go."), max_tokens=max_tokens, **sampling), answer_prefix=prefix)


def assert_invoice(text):
    invoice = json.loads(text)
    assert list(invoice) == ["vendor", "currency", "total"]
    assert len(invoice["vendor"]) <= 5 and invoice["currency"] in "€円"
    assert invoice["total"] in range(10, 100)
    assert text == text.strip()


def allowed(family, asked, stop_ids=(), size=None):
    scores = torch.zeros(1, size or family.config.get_text_config().vocab_size)
    return set(
        Constraint(family, asked).mask(scores, stop_ids)[0].isfinite().nonzero().T[0].tolist()
    )


@each_vocabulary
def test_both_engines_obey_and_leave_the_rest_of_the_batch_alone(architecture):
    requests = [
        ask(json_schema=INVOICE),
        request(user(picture(), "What is this?")),
        ask(json_schema=INVOICE, temperature=2, top_k=40, top_p=0.9, seed=1),
        ask(regex=r" [🙂好]/\d{3}"),
    ]
    greedy, _, sampled, matched = answers = Engine(architecture).answers(*requests)
    for asked, answer in zip(requests, answers, strict=True):
        assert_same(answer, run(architecture, asked))
    assert_invoice(greedy.text)
    assert_invoice(sampled.text)
    assert re.fullmatch(" [🙂好]/[0-9]{3}", matched.text)
    assert {answer.done.finish_reason for answer in (greedy, sampled, matched)} == {"stop"}


@each_vocabulary
def test_the_prefix_is_part_of_what_must_match(architecture):
    prefix = '{"vendor": "é '
    assert_invoice(prefix + run(architecture, ask(prefix, json_schema=INVOICE)).text)
    assert run(architecture, ask("a", regex="a b")).text == " b"
    assert run(architecture, ask("a b", regex="a b")).text == ""
    with pytest.raises(InputError, match="does not allow the start"):
        run(architecture, ask("Sure!", json_schema=INVOICE))


@each_vocabulary
def test_olmocrs_front_matter(architecture):
    assert re.fullmatch(OLMOCR_PAGE, run(architecture, ask("", 140, regex=OLMOCR_PAGE)).text)


def test_any_object_is_allowed_but_not_endless_padding():
    family, any_object = family_of("qwen3_vl"), '{"type": "object"}'
    end = family.end_of_turn
    whole = json.dumps({"a": [1.5, None, {"b": "é\n"}], "c": True}, indent=4, ensure_ascii=False)
    assert allowed(family, ask(whole, json_schema=any_object), [end]) == {end}
    for wrong in ("[", "{\n\n", "{  ", "{\n" + " " * 25):
        with pytest.raises(InputError, match="does not allow"):
            Constraint(family, ask(wrong, json_schema=any_object))


@each_vocabulary
def test_control_tokens_and_spare_rows_are_ruled_out_and_every_stop_token_can_end(architecture):
    family = new_family(architecture)
    known = len(family.processor.tokenizer)
    family.config.get_text_config().vocab_size = known + 40
    controls = {index for index in range(known) if family.vocabulary.is_control(index)}
    never, stops = controls | set(range(known, known + 50)), sorted(controls)[:2]
    anything = r"[\s\S]{2,}"
    assert not allowed(family, ask("a", regex=anything), stops, known + 50) & never
    assert allowed(family, ask("ab", regex=anything), stops, known + 50) & never == set(stops)


@each_vocabulary
def test_a_control_tokens_name_is_spelt_out_as_text(architecture):
    name = family_of(architecture).processor.image_token
    assert run(architecture, ask(regex=name.replace("|", r"\|"))).text == name


def test_sampling_narrows_what_the_mask_leaves():
    greedy = run("llava", ask(regex="[0-9]{9}"))
    assert run("llava", ask(regex="[0-9]{9}", temperature=2, top_k=1)).text == greedy.text
    assert run("llava", ask(regex="[0-9]{9}", temperature=2, top_p=1e-9)).text == greedy.text
    assert_same(  # the scores are the model's own
        run("llava", replace(ask(), forced_tokens=tuple(greedy.ids))), greedy
    )


def test_a_constraint_that_fails_in_mid_answer_ends_only_its_own_request():
    engine = Engine("llava")
    failing, other = engine.add(ask(regex="[0-9]{9}")), engine.add(ask(max_tokens=9))
    engine.step_until(lambda: len(failing.streamer.token_ids) == 2)
    failing.constraint.advance(0)
    assert isinstance(engine.finish(failing).events[-1], InputError)
    assert_same(engine.finish(other), run("llava", ask(max_tokens=9)))


def test_the_tokenizer_is_built_once_for_a_model(monkeypatch):
    built, build, family = [], constraints.LLTokenizer, new_family("llava")
    monkeypatch.setattr(constraints, "LLTokenizer", lambda t: built.append(t) or build(t))
    Constraint(family, ask(regex="a b"))
    Constraint(family, ask(json_schema=INVOICE))
    assert len(built) == 1


@pytest.mark.real
def test_a_real_model_fills_in_fields():
    page = Image.new("RGB", (512, 300), "white")
    lines = "INVOICE\nVendor: Acme Tools\nDate: 2024-03-15\nTotal: 482.10"
    ImageDraw.Draw(page).text((30, 30), lines, "black", font_size=36, spacing=20)
    schema = object_of(**{name: {"type": "string"} for name in ("vendor", "date", "total")})
    turn = user(Picture(page), "Give the vendor, date and total of this invoice as JSON.")
    pool = ModelPool(Catalog.load(), Settings(device="cpu", probe=False))
    try:
        backend = pool.backend("HuggingFaceTB/SmolVLM-256M-Instruct")
        events = list(backend.stream(request(turn, max_tokens=100, json_schema=schema)))
    finally:
        pool.close()
    found = json.loads("".join(event.text for event in events if isinstance(event, Text)))
    assert found == {"vendor": "Acme Tools", "date": "2024-03-15", "total": "482.10"}
