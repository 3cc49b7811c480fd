import pytest

from vlm_demo.documents.layout.assembly import assemble
from vlm_demo.documents.layout.blocks import Block
from vlm_demo.documents.layout.columns import split_columns
from vlm_demo.documents.layout.paragraphs import Piece, paragraph, piece_of, rows_of, tidy
from vlm_demo.documents.layout.tables import table_text


@pytest.mark.parametrize(
    ("drawn", "meant"),
    [
        ("Dvoˇr´ak, Mu˜noz, Mart´ın, Fran¸cois", "Dvořák, Muñoz, Martín, François"),
        ("Ana´s ﬁle `ls`", "Ana´s file `ls`"),
    ],
)
def test_accents_join_their_letters(drawn, meant):
    assert tidy(drawn) == meant


def test_an_exponent_stays_raised():
    spans = [{"text": "10", "flags": 0}, {"text": "3", "flags": 1}]
    assert piece_of({"spans": spans, "bbox": (0, 0, 1, 1)}).text == "10³"


def test_wrapped_lines_join_and_short_ones_stay_apart():
    lines = [("A hyphen-", 100), ("ated Anglo-", 100), ("Saxon word.", 40), ("Next", 30)]
    pieces = [Piece(text, (0, 10 * n, right, 10 * n + 9)) for n, (text, right) in enumerate(lines)]
    assert paragraph(rows_of(pieces)) == "A hyphenated Anglo-Saxon word.  \nNext"


@pytest.mark.parametrize(
    ("right_edge", "parts"), [(420, ["title", "left", "right"]), (235, ["title left right"])]
)
def test_columns_are_parted_but_an_entry_keeps_its_page_number(right_edge, parts):
    pieces = [Piece("title", (0, 0, 420, 10))]
    for top in range(12, 72, 12):
        pieces.append(Piece("left", (0, top, 200, top + 10)))
        pieces.append(Piece("right", (220, top, right_edge, top + 10)))
    found = [" ".join(dict.fromkeys(p.text for p in part)) for part in split_columns(pieces)]
    assert found == parts


def test_a_right_to_left_row_starts_at_the_right():
    [row] = rows_of([Piece("עולם", (0, 0, 40, 9)), Piece("שלום", (50, 0, 90, 9))])
    assert row.text == "שלום עולם"


def test_a_plain_table_is_markdown_and_a_centred_heading_spans_its_columns():
    body = "<tr><td>a|b</td><td>1 &lt; 2</td><td>3</td></tr></table>"
    years = "<tr><th></th><th>2024</th><th>2025</th></tr>"
    assert table_text(f"<table>{years}{body}").splitlines()[-1] == r"| a\|b | 1 < 2 | 3 |"
    spanned = table_text(f"<table><tr><th></th><th>Year</th><th></th></tr>{years}{body}")
    assert '<tr><th></th><th colspan="2">Year</th></tr>' in spanned
    assert "1 &lt; 2" in spanned


@pytest.mark.parametrize("numbers", ["1234", "1324"])
def test_numbered_cards_are_read_by_number_across_or_down(numbers):
    blocks = []
    for place, number in enumerate(numbers):
        x, y = 0.1 + place % 2 * 0.5, 0.2 + place // 2 * 0.3
        blocks.append(Block("section-header", (x, y, x + 0.2, y + 0.02), f"{number}. Card", 2))
        blocks.append(Block("text", (x, y + 0.05, x + 0.3, y + 0.2), f"Body {number}"))
    blocks.sort(key=lambda block: block.box[1])
    assert assemble(blocks) == "\n\n".join(f"## {n}. Card\n\nBody {n}" for n in "1234")


def test_a_footer_goes_unless_it_is_in_the_body_or_all_there_is():
    footer = Block("page-footer", (0.1, 0.95, 0.4, 0.97), "Annual report")
    body = Block("text", (0.1, 0.2, 0.9, 0.5), "# 1 in sales")
    total = Block("page-footer", (0.1, 0.51, 0.4, 0.53), "Total 42")
    assert assemble([body, total, footer]) == "\\# 1 in sales\n\nTotal 42"
    assert assemble([footer]) == "Annual report"
    assert assemble([body, footer], is_page=False).endswith("Annual report")
