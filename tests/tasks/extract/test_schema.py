import datetime
import json
from decimal import Decimal
from enum import Enum
from typing import Literal

import pydantic
import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.extract.fields import Field, format_fields, parse_fields
from vlm_demo.tasks.extract.schema import from_schema, nested, read_schema, to_schema


class Currency(Enum):
    EUR = "EUR"
    USD = "USD"


class Party(pydantic.BaseModel):
    name: str


class Item(pydantic.BaseModel):
    what: str
    count: int | None = None


class Invoice(pydantic.BaseModel):
    seller: Party
    due: datetime.date | None = pydantic.Field(None, description="When to pay")
    total: Decimal
    paid: bool
    currency: Currency | None
    kind: Literal["invoice"]
    items: list[Item] | None
    tags: list[str]


FIELDS = (
    Field("seller.name", "text", path=("seller", "name")),
    Field("due", "date", "When to pay"),
    Field("total", "number"),
    Field("paid", "boolean"),
    Field("currency", "choice", choices=("EUR", "USD")),
    Field("kind", "choice", choices=("invoice",)),
    Field("items", "table", columns=(Field("what", "text"), Field("count", "number"))),
    Field("tags", "table", columns=(Field("", "text"),)),
)


def test_a_pydantic_model_gives_fields_and_takes_their_values_back():
    assert from_schema(Invoice.model_json_schema()) == FIELDS
    values = ["Acme", "2021-04-03", 12.5, True, "EUR", "invoice", [{"what": "Pen", "count": 2}], []]
    named = dict(zip((field.name for field in FIELDS), values, strict=True))
    invoice = Invoice.model_validate(nested(FIELDS, named))
    assert (invoice.seller.name, invoice.items[0].count) == ("Acme", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_fields_come_back_the_same(tmp_path, encoding):
    fields = (*FIELDS, Field("Gebühr", "money"), Field("note"))
    (tmp_path / "s.json").write_text(json.dumps(to_schema(fields), ensure_ascii=False), encoding)
    assert read_schema(tmp_path / "s.json", "s.json") == fields


def test_null_keywords_say_nothing():
    schema = {"properties": {"a": {"type": None, "description": None, "enum": None}}}
    assert from_schema(schema) == (Field("a"),)


def test_a_title_describes_a_field_unless_it_repeats_the_name():
    titled = {"f1": {"title": "Grand total"}, "due_date": {"title": "Due Date"}}
    assert from_schema({"properties": titled}) == (
        Field("f1", description="Grand total"),
        Field("due_date"),
    )


def test_a_number_or_a_string_may_be_a_code():
    assert from_schema({"properties": {"id": {"type": ["integer", "string"]}}}) == (Field("id"),)


def test_a_bare_type_is_told_what_belongs_there():
    with pytest.raises(InputError, match="has number where an object"):
        from_schema({"properties": {"total": "number"}})


def test_inline_fields():
    fields = parse_fields(" vendor name ,total: Money;status:paid | due,\n")
    assert format_fields(fields) == "vendor name,total:money,status:paid|due"
    assert [field.type for field in fields] == ["any", "money", "choice"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(",", "from 1 to 64"), ("a,a:date", "twice"), ("a:mony", "“mony”"), (":date", "no name")],
)
def test_bad_inline_fields(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_fields(text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([1], "where an object"),
        ({"total": "number"}, 'needs "properties"'),
        ({"properties": {"a": 3}}, "where an object"),
        ({"properties": {"a": {"type": "strng"}}}, "“strng”"),
        ({"properties": {"a": {"$ref": "#/$defs/A"}}}, "does not define"),
        ({"properties": {"a": {"$ref": "#"}}}, "holds itself"),
        ({"properties": {"a": {"items": {"type": "array"}}}}, "list inside a list"),
    ],
)
def test_bad_schemas(schema, cause):
    with pytest.raises(InputError, match=cause):
        from_schema(schema)


def test_a_schema_cannot_read_another_file(tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "string"}')
    with pytest.raises(InputError, match="does not define"):
        from_schema({"properties": {"a": {"$ref": other.as_uri()}}})
