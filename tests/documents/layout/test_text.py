import pytest

from vlm_demo.documents.layout.blocks import Block, assemble
from vlm_demo.documents.layout.paragraphs import paragraph, spellings_in, split_columns
from vlm_demo.documents.layout.reader import without_furniture
from vlm_demo.documents.layout.tables import Cell, grids_of, table_text
from vlm_demo.media.pdf.lines import tidy, typed_line


@pytest.mark.parametrize(
    ("drawn", "meant"),
    [
        ("Dvoˇr´ak, Mu˜noz, Mart´ın, Fran¸cois", "Dvořák, Muñoz, Martín, François"),
        ("Ana´s ﬁle `ls`", "Ana´s file `ls`"),
        ("ar\xadrange\xad", "arrange\xad"),
    ],
)
def test_accents_join_their_letters(drawn, meant):
    assert tidy(drawn) == meant


def test_wrapped_lines_join_and_short_ones_stay_apart():
    lines = [("A hyphen-", 100), ("ated Anglo-", 100), ("Saxon word.", 40), ("Next", 30)]
    pieces = [
        typed_line(text, (0, 10 * n, right, 10 * n + 9)) for n, (text, right) in enumerate(lines)
    ]
    assert paragraph(pieces) == "A hyphenated Anglo-Saxon word.  \nNext"


@pytest.mark.parametrize(
    ("end", "start", "elsewhere", "meant"),
    [
        ("third-", "party", "Third-party cover", "third-party"),
        ("co-", "operate", "cooperate, cooperate and co-operate", "cooperate"),
        ("www.north-", "quay.org", "", "www.north-quay.org"),
        ("harbour-", "master@quay.org", "", "harbour-master@quay.org"),
        ("state-of-the-", "art", "", "state-of-the-art"),
    ],
)
def test_a_hyphen_that_belongs_to_the_word_stays(end, start, elsewhere, meant):
    lines = [typed_line(end, (0, 0, 100, 9)), typed_line(start, (0, 10, 100, 19))]
    assert paragraph(lines, lambda: spellings_in(elsewhere)) == meant


def test_a_broken_address_is_joined_in_widely_justified_text():
    pieces = [
        ("see", (0, 0, 15, 9)),
        ("www.north-", (50, 0, 100, 9)),
        ("quay.org", (0, 10, 40, 19)),
    ]
    assert paragraph([typed_line(*piece) for piece in pieces]) == "see www.north-quay.org"


@pytest.mark.parametrize(
    ("right_edge", "parts"), [(420, ["title", "left", "right"]), (235, ["title left right"])]
)
def test_columns_are_parted_but_an_entry_keeps_its_page_number(right_edge, parts):
    pieces = [typed_line("title", (0, 0, 420, 10))]
    for top in range(12, 72, 12):
        pieces.append(typed_line("left", (0, top, 200, top + 10)))
        pieces.append(typed_line("right", (220, top, right_edge, top + 10)))
    found = [" ".join(dict.fromkeys(p.text for p in part)) for part in split_columns(pieces)]
    assert found == parts


def test_a_right_to_left_row_starts_at_the_right():
    row = [typed_line("עולם", (0, 0, 40, 9)), typed_line("שלום", (50, 0, 90, 9))]
    assert paragraph(row) == "שלום עולם"


def table_of(rows, headings=1):
    boxes = [
        [(50 * x, 10 * y, 50 * x + 50, 10 * y + 10) for x in range(3)] for y in range(len(rows))
    ]
    tags = ["th" if y < headings else "td" for y in range(len(rows))]
    html = "".join(f"<tr>{f'<{tag}>unseen</{tag}>' * 3}</tr>" for tag in tags)
    lines = [
        typed_line(text, boxes[y][x]) for y, row in enumerate(rows) for x, text in enumerate(row)
    ]
    return table_text(grids_of({"html_tables": [{"html": html, "cells": boxes}]}), lines, paragraph)


def test_a_plain_table_is_markdown_and_a_centred_heading_spans_its_columns():
    rows = [("", "2024", "2025"), ("a|b", "1 < 2", "3")]
    assert table_of(rows).splitlines()[-1] == r"| a\|b | 1 < 2 | 3 |"
    spanned = table_of([("", "Year", ""), *rows], headings=2)
    assert '<tr><th></th><th colspan="2">Year</th></tr>' in spanned
    assert "1 &lt; 2" in spanned
    assert table_of([rows[0], ("2*3*4", "5*", "a_b")]).endswith(r"| 2\*3\*4 | 5* | a_b |")


def test_a_list_that_is_found_as_one_row_is_parted():
    grid = [[Cell((0, 0, 100, 30)), Cell((100, 0, 150, 30))]]
    rows = enumerate([("Item", "Price"), ("Soup", "6.50"), ("Tea", "4.00")])
    lines = [
        typed_line(text, (100 * x, 10 * y, 100 * x + 40, 10 * y + 9))
        for y, row in rows
        for x, text in enumerate(row)
    ]
    assert table_text([grid], lines, paragraph).endswith("| Soup | 6.50 |\n| Tea | 4.00 |")


def test_a_right_to_left_table_starts_with_its_right_column():
    table = table_of([("מחיר", "כמות", "שם המוצר"), ("45.50", "12", "תפוח אדום")])
    assert table.splitlines()[::2] == ["| שם המוצר | כמות | מחיר |", "| תפוח אדום | 12 | 45.50 |"]


@pytest.mark.parametrize("numbers", ["1234", "1324"])
def test_numbered_cards_are_read_by_number_across_or_down(numbers):
    blocks = []
    for place, number in enumerate(numbers):
        x, y = 0.1 + place % 2 * 0.5, 0.2 + place // 2 * 0.3
        blocks.append(Block("section-header", (x, y, x + 0.2, y + 0.02), f"{number}. Card", 2))
        blocks.append(Block("text", (x, y + 0.05, x + 0.3, y + 0.2), f"Body {number}"))
    blocks.sort(key=lambda block: block.box[1])
    assert assemble(blocks) == "\n\n".join(f"## {n}. Card\n\nBody {n}" for n in "1234")


def test_a_running_footer_goes_unless_it_is_all_there_is():
    footer = Block("page-footer", (0.1, 0.95, 0.4, 0.97), "Annual report", is_running=True)
    body = Block("text", (0.1, 0.2, 0.9, 0.5), "# 1 in sales")
    total = Block("page-footer", (0.1, 0.51, 0.4, 0.53), "Total 42")
    assert without_furniture([body, total, footer], 1).markdown == "\\# 1 in sales\n\nTotal 42"
    assert without_furniture([footer], 1).markdown == "Annual report"


@pytest.mark.parametrize(
    ("text", "beside", "is_kept"),
    [
        ("Tides Quarterly 12 (2019) 345–360", "", False),
        ("https://doi.org/10.1000/tq.2019.7", "", False),
        ("Downloaded from quay.example on 3 May 2021", "", False),
        ("Tides Quarterly, 2019", "14", False),
        ("Research article", "Vol. 3, No. 2", False),
        ("Okafor et al. Tides (2019) 20:345", "", False),
        ("Harbour Office", "", True),
        ("Booking code XKQPLM", "1", True),
        ("Okafor et al. v. Harbour Office", "", True),
        ("Okafor et al., filed 03/04/2024", "", True),
        ("Rate 10.1250/unit", "", True),
        ("PO 4500(12): 7 pallets", "", True),
        ("Downloaded on 12/03/2024", "", True),
        ("Payslip March 2024", "Downloaded from quay.example", True),
        ("Harbour Office", "Page 1 of 2", True),
        ("HB-20817", "1", True),
        ("12 March 2024", "1", True),
        ("Patient: Ada Okafor", "1", True),
        ("Invoice 2019", "ISSN 1234-5678", True),
        ("Downloaded from quay.example for account 7741", "", True),
    ],
)
def test_a_line_printed_once_goes_only_if_it_is_plainly_furniture(text, beside, is_kept):
    blocks = [
        Block("text", (0.1, 0.2, 0.9, 0.5), "Body"),
        Block("page-footer", (0.1, 0.95, 0.5, 0.97), text),
        Block("page-footer", (0.7, 0.95, 0.9, 0.97), beside, is_running=beside[-1:].isdigit()),
    ]
    found = without_furniture(blocks, 1)
    assert (text in found.markdown, blocks[1] in found.furniture) == (is_kept, not is_kept)
