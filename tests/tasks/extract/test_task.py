import json
from collections import Counter

import pymupdf
import pytest

from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import Settings
from vlm_demo.media.file import Word
from vlm_demo.prompt.planning import Planner
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.extract.fields import Field, parse_fields
from vlm_demo.tasks.extract.habits import settle
from vlm_demo.tasks.extract.task import extract
from vlm_demo.tasks.streams import Action

HEAD = """Harbour Joinery Ltd
5 Castle Row
Leeds LS1 4AB

Invoice number: 00417 | | Invoice date: 23/03/2021

Description | Qty | Unit price | Amount
Oak shelf | 2 | 600.00 | 1,200.00
oiled and fitted
Hinge | 4 | 2.50 | 10.00"""
FOOT = """Description | Qty | Unit price | Amount
Handle | 1 | 8.00 | 8.00

 | | Subtotal | 1,218.00
 | | VAT 20% | 243.60
 | | Total | £1,461.60
Paid: no"""
USUAL = ChatOptions()
COLUMNS = parse_fields("description:text,quantity:number,unit_price:money,amount:money")
ITEMS = Field("items", "table", columns=COLUMNS)
ROWS = [
    {"description": "Oak shelf oiled and fitted", "quantity": 2, "unit_price": 600, "amount": 1200},
    {"description": "Hinge", "quantity": 4, "unit_price": 2.5, "amount": 10},
    {"description": "Handle", "quantity": 1, "unit_price": 8, "amount": 8},
]


def write(path, *pages, rotation=0):
    """Cells are parted by bars."""
    with pymupdf.open() as document:
        for text in pages:
            page = document.new_page(width=600, height=400)
            for row, line in enumerate(text.split("\n")):
                for column, cell in enumerate(line.split("|")):
                    page.insert_text((40 + 135 * column, 40 + 16 * row), cell.strip())
            page.set_rotation(rotation)
        document.save(path)
    return path


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def small(**answers):
    """Answers the question that holds each of these words."""

    def script(request):
        question = prompt_of(request).splitlines()[-1]
        return next(answer for word, answer in answers.items() if word in question)

    return ScriptedBackend(script, family="SmolVLM")


def large(**values):
    return ScriptedBackend(lambda request: json.dumps(values))


@pytest.fixture
def read(tmp_path, user_files):
    def read(backend, fields, *pages, file=None, options=USUAL, action=None, rotation=0):
        chat = ChatTask(lambda name: backend, Planner(user_files, 8), Limits())
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pdf"
        file = file or user_files.attach(write(path, *pages, rotation=rotation), "invoice.pdf")
        fields = parse_fields(fields) if isinstance(fields, str) else fields
        return finish(extract(chat, "m", [file], fields, options, {}, action or Action()))

    return read


@pytest.mark.parametrize("make", [small, large])
def test_values_are_copied_from_their_page(read, make):
    model = make(seller="Harbor Joinery Ltd", date="23 March 2021", total="1461.6")
    found = read(model, "seller:text,date:date,total:money", HEAD, FOOT)
    assert found.values == {"seller": "Harbour Joinery Ltd", "date": "2021-03-23", "total": 1461.6}
    total = found.details["total"]
    assert (total["text"], total["page"], total["confidence"]) == ("£1,461.60", 2, "high")
    assert total["box"] == pytest.approx([0.74, 0.28, 0.82, 0.31], abs=0.015)


@pytest.mark.parametrize("make", [small, large])
def test_fields_without_types_follow_the_page(read, make):
    model = make(number="00417", date="23/03/2021", total="£1,461.60")
    found = read(model, "number,date,total", HEAD, FOOT)
    assert found.values == {"number": "00417", "date": "2021-03-23", "total": 1461.6}


@pytest.mark.parametrize("make", [small, large])
def test_a_value_may_run_over_lines(read, make):
    found = read(make(address="5 Castle Row, Leeds LS1 4AB"), "address:text", HEAD)
    assert found.values == {"address": "5 Castle Row Leeds LS1 4AB"}


@pytest.mark.parametrize("make", [small, large])
def test_what_the_model_invents_is_left_empty(read, make):
    found = read(
        make(iban="GB29 6016 1331", discount="55.00"), "iban:text,discount:money", HEAD, FOOT
    )
    assert found.values == {"iban": None, "discount": None}


def test_one_printed_date_does_not_serve_two_fields(read):
    found = read(small(date="23/03/2021"), "invoice_date:date,due_date:date", HEAD)
    assert found.values == {"invoice_date": "2021-03-23", "due_date": None}


@pytest.mark.parametrize("make", [small, large])
def test_standing_on_the_page_does_not_make_a_value_sure(read, make):
    total = read(make(total="243.60"), "total:money", FOOT).details["total"]
    assert total["value"] == 1461.6 or total["confidence"] == "low"


@pytest.mark.parametrize("make", [small, large])
def test_choices_and_booleans_have_sources(read, make):
    found = read(make(currency="GBP", paid="no"), "currency:EUR|GBP,paid:boolean", FOOT)
    assert found.values == {"currency": "GBP", "paid": False}
    assert [each["text"] for each in found.details.values()] == ["£1,461.60", "no"]


@pytest.mark.parametrize("rotation", [0, 90])
def test_line_items_run_over_pages_and_lead_to_the_total(read, rotation):
    fields = [ITEMS, Field("total", "money")]
    items = read(small(total="1,461.60"), fields, HEAD, FOOT, rotation=rotation).details["items"]
    assert (items["value"], items["adds_up"], items["confidence"]) == (ROWS, True, "high")
    assert [row["amount"]["page"] for row in items["rows"]] == [1, 1, 2]


@pytest.mark.parametrize(("count", "confidence"), [(3, "high"), (2, "low")])
def test_a_missed_item_puts_the_table_and_the_total_in_doubt(read, count, confidence):
    rows = [{name: str(value) for name, value in row.items()} for row in ROWS[:count]]
    found = read(large(items=rows, total="1,461.60"), [ITEMS, Field("total", "money")], HEAD, FOOT)
    assert found.values["items"] == ROWS[:count]
    assert [each["confidence"] for each in found.details.values()] == [confidence] * 2


@pytest.mark.parametrize(("name", "said"), [("total", "1,437.24"), ("tax", "109.62")])
def test_items_add_up_with_two_equal_taxes_whichever_amount_is_asked_for(read, name, said):
    foot = FOOT.replace("VAT 20% | 243.60", "State tax | 109.62\n | | City tax | 109.62")
    pages = HEAD, foot.replace("1,461.60", "1,437.24")
    found = read(small(**{name: said}), [ITEMS, Field(name, "money")], *pages)
    assert found.details["items"]["adds_up"]


@pytest.mark.parametrize("make", [small, large])
@pytest.mark.parametrize(
    ("field", "printed", "said", "value", "confidence"),
    [
        ("total:money", "Total | - 120.00", "-120.00", -120, "high"),
        ("total:money", "Total | -120.00", "120.00", -120, "low"),
        ("total:money", "Total | 120.00 CR", "120.00 CR", 120, "low"),
        ("total:money", "Total | $1.5 million", "$1.5 million", 1500000, "high"),
        ("date:date", "Date: 21/03/04\nPrinted 2021/03/04", "21/03/04", "2021-03-04", None),
        ("status:paid|due", "Status: not paid", "paid", "paid", "low"),
        ("status:paid|not paid", "Status: not paid", "not paid", "not paid", "high"),
    ],
)
def test_what_stands_around_a_value_counts(read, make, field, printed, said, value, confidence):
    name, page = field.partition(":")[0], f"A credit note of more than a few words\n{printed}"
    detail = read(make(**{name: said}), field, page).details[name]
    assert (detail["value"], detail["confidence"]) == (value, confidence or detail["confidence"])


def test_a_near_miss_of_a_text_layer_is_not_blamed_on_ocr(read):
    assert read(large(total="1,461.80"), "total:money", FOOT).values == {"total": None}


def test_a_code_that_the_model_read_otherwise_is_in_doubt(read):
    found = read(large(code="INV-2021-00418"), "code:text", f"{HEAD}\nINV-2021-00417")
    assert found.details["code"]["confidence"] == "low"


def test_a_page_with_no_items_has_none(read):
    page = "Thank you for paying your subscription early\nTotal | 12.00"
    assert (
        read(small(total="12.00"), [ITEMS, Field("total", "money")], page).values["items"] is None
    )


def test_prices_and_quantities_lead_to_the_total(read):
    fields = [Field("items", "table", columns=COLUMNS[:3]), Field("total", "money")]
    assert read(small(total="1,461.60"), fields, HEAD, FOOT).details["items"]["adds_up"]


def test_a_name_goes_without_its_aside(read):
    page = HEAD.replace("Ltd", "Ltd (048219-A)")
    found = read(small(company="Harbour Joinery Ltd (048219-A)"), "company", page)
    assert found.values == {"company": "Harbour Joinery Ltd"}


def test_a_value_in_running_text(read):
    page = "This lease is made between Anna Berg and the owners of the mill,\nfor a term of years."
    assert read(small(tenant="Anna Berg"), "tenant:text", page).values == {"tenant": "Anna Berg"}


def test_a_date_that_ocr_garbled_is_kept_in_doubt(read, picture, monkeypatch):
    texts = ["Thank", "you", "for", "shopping", "with", "us", "on", "23/O3/2021"]
    words = [Word(text, (n / 10, 0.1, n / 10 + 0.09, 0.15)) for n, text in enumerate(texts)]
    monkeypatch.setattr("vlm_demo.documents.documents.Documents.words", lambda *_: words)
    date = read(large(date="23/03/2021"), "date:date", file=picture()).details["date"]
    assert (date["value"], date["confidence"], date["box"][0]) == ("2021-03-23", "low", 0.7)


@pytest.mark.parametrize(
    ("kind", "text", "one", "other"),
    [
        ("date", "03/04/2021", ("23/04/2021", "2021-04-03"), ("04/23/2021", "2021-03-04")),
        ("money", "1.250", ("3,50", 1250), ("3.50", 1.25)),
    ],
)
def test_ambiguity_is_settled_by_the_document_then_by_the_run(read, kind, text, one, other):
    def document(rest):
        page = f"A letter of more than a few words\nValue: {text}\nAlso {rest}"
        return read(large(value=text), f"value:{kind}", page)

    alone, tally = document("nothing").details, Counter()
    assert "two ways" in alone["value"]["reasons"][0]
    for (witness, value), confidence in zip([one, other], ["high", "low"], strict=True):
        found = document(witness)
        assert (found.values["value"], found.details["value"]["confidence"]) == (value, "high")
        assert settle(alone, Counter(found.habits))["value"]["value"] == value
        tally.update(found.habits)
        alone = settle(alone, tally)
        assert alone["value"]["confidence"] == confidence


def test_a_long_file_is_searched(read):
    pages = ["Terms of sale, and nothing more"] * 12
    pages[8] = FOOT
    found = read(small(total="1,461.60"), "total:money", *pages)
    assert (found.values["total"], found.details["total"]["page"]) == (1461.6, 9)
    assert len(found.pages) <= 3


def test_a_photo_keeps_the_models_word_with_no_source(read, picture, monkeypatch):
    monkeypatch.setattr("vlm_demo.documents.documents.Documents.words", lambda *_: [])
    colour = read(large(colour="red"), "colour", file=picture()).details["colour"]
    assert (colour["value"], colour["box"], colour["confidence"]) == ("red", None, "low")


def test_an_empty_value_is_sure_only_if_every_page_was_read(read, picture, monkeypatch):
    def confidence(*pages, **file):
        return read(large(iban=None), "iban", *pages, **file).details["iban"]["confidence"]

    assert (confidence(FOOT), confidence(*[FOOT] * 9)) == ("high", "low")
    monkeypatch.setattr("vlm_demo.documents.documents.Documents.words", lambda *_: [])
    assert confidence(file=picture()) == "low"


def test_pictures_only_sends_no_words(read):
    model = small(total="1,461.60")
    read(model, "total", FOOT, options=ChatOptions(pictures_only=True))
    assert "Subtotal" not in model.last_prompt


def test_a_short_answer_names_its_cause(read):
    with pytest.raises(InputError, match="allow a longer answer"):
        read(large(a="b c d"), "a", FOOT, options=ChatOptions(Sampling(max_tokens=2)))


def test_json_in_a_fence_is_read(read):
    model = ScriptedBackend(lambda request: '```json\n{"total": 1461.6}\n```')
    assert read(model, "total:money", FOOT).values == {"total": 1461.6}


def test_stop(read):
    action, model = Action(), small()
    action.cancel()
    assert read(model, "total", FOOT, action=action) is None
    assert model.requests == []


def run(model, path, fields, options=USUAL):
    with Runtime(Settings()) as runtime:
        file = runtime.files.attach(path, path.name)
        return finish(extract(runtime.chat, model, [file], fields, options, {}, Action()))


@pytest.mark.parametrize("architecture", ["qwen2_vl", "llava"])
def test_other_families_are_held_to_the_shape(tmp_path, architecture):
    fields, path = parse_fields("currency:EUR|GBP,paid:boolean"), write(tmp_path / "a.pdf", FOOT)
    found = run(str(miniature(architecture)), path, fields, ChatOptions(detail="low"))
    assert found.values["currency"] in ("EUR", "GBP", None)
    assert found.values["paid"] in (True, False, None)
    assert found.usage.completion_tokens > 0


@pytest.mark.real
def test_real_weights_read_a_scan(tmp_path):
    with pymupdf.open(write(tmp_path / "a.pdf", f"{HEAD}\n{FOOT.partition('Amount')[2]}")) as pdf:
        pdf[0].get_pixmap(dpi=110).save(tmp_path / "a.png")
    found = run("smolvlm-500m", tmp_path / "a.png", parse_fields("company,date,total,iban"))
    wanted = {"company": "Harbour Joinery Ltd", "date": "2021-03-23", "total": 1461.6, "iban": None}
    assert found.values == wanted
