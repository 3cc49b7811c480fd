"""A page's text is what the page shows, in the prompt, the words, the anchor and the transcript."""

import io

import pymupdf
import pytest
from PIL import Image

from tests.support.pages import LETTER, scan
from vlm_demo.documents.anchor import locate
from vlm_demo.media.pdf.text import read_sheet, survey, words

AT, OVER = (100, 200), pymupdf.Rect(98, 186, 180, 205)
BLACK, WHITE = (0, 0, 0), (1, 1, 1)


@pytest.fixture
def page():
    return pymupdf.open().new_page(width=500, height=400)


def reopened(page):
    return pymupdf.open(stream=page.parent.tobytes())[0]


def text_of(page):
    return read_sheet(reopened(page)).text


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def draw(page, operators):
    """In PDF's own operators, with y upwards."""
    page.insert_text((0, 0), " ")
    page.parent.update_stream(page.get_contents()[-1], f"q {operators} Q".encode())


def write(page, **style):
    page.insert_text(AT, "Fee: 9,275.", **style)


def square(page, **style):
    note = page.add_rect_annot(OVER + (-3, -3, 3, 3))  # noqa: RUF005
    note.set_colors(fill=BLACK)
    note.update(**style)


def frame(right):
    return f"0 0 m {right} 0 l {right} 400 l 0 400 l 0 0 l h"


TYPED = "BT /helv 11 Tf 100 200 Td (Fee: 9,275.) Tj ET"
HIDDEN = {
    "white": lambda p: write(p, color=WHITE),
    "nearly white": lambda p: write(p, color=(0.98, 0.98, 0.98)),
    "unpainted": lambda p: write(p, render_mode=3),
    "transparent": lambda p: write(p, fill_opacity=0),
    "a speck": lambda p: write(p, fontsize=0.5),
    "black on black": lambda p: (p.draw_rect(OVER, fill=BLACK), write(p)),
    "white box": lambda p: (write(p), p.draw_rect(OVER, None, WHITE)),
    "black box": lambda p: (write(p), p.draw_rect(OVER, fill=BLACK)),
    "marker pen": lambda p: (write(p), p.draw_line((95, 196), (180, 196), width=16)),
    "picture": lambda p: (
        write(p),
        p.insert_image(OVER, stream=png(Image.effect_noise((82, 19), 80))),
    ),
    "annotation": lambda p: (write(p), square(p)),
    "clipped": lambda p: draw(p, f"0 0 99 400 re W n {TYPED}"),
    "clipped by a triangle": lambda p: draw(p, f"0 0 m 500 0 l 500 400 l h W n {TYPED}"),
    "clipped by four drawn sides": lambda p: draw(p, f"{frame(99)} W n {TYPED}"),
    "clipped by a bow tie": lambda p: draw(
        p, f"0 0 m 500 400 l 0 400 l 500 0 l 0 0 l h W n {TYPED}"
    ),
    "layer off": lambda p: write(p, oc=p.parent.add_ocg("Old prices", on=False)),
    "cropped": lambda p: (write(p), p.set_cropbox(pymupdf.Rect(50, 20, 450, 180))),
}
SHOWN = {
    "white on dark": lambda p: (p.draw_rect(OVER, fill=(0, 0, 0.4)), write(p, color=WHITE)),
    "pale": lambda p: write(p, color=(0.85, 0.85, 0.85), fontsize=6),
    "outlined": lambda p: write(p, render_mode=2, color=BLACK, fill=WHITE),
    "highlighted": lambda p: (write(p), p.add_highlight_annot(OVER)),
    "veiled": lambda p: (write(p), p.draw_rect(OVER, fill=(1, 1, 0), fill_opacity=0.6)),
    "translucent annotation": lambda p: (write(p), square(p, opacity=0.4)),
    "a stencil": lambda p: draw(p, f"7 Tr {TYPED} 1 0 0 rg 0 0 500 400 re f"),
    "underlined": lambda p: (write(p), p.draw_line((100, 201), (156, 201))),
    "underline annotation": lambda p: (write(p), p.add_underline_annot(p.search_for("9,275"))),
    "on a chart's grid": lambda p: (p.draw_line((20, 196), (480, 196)), write(p)),
    "a white line under it": lambda p: (p.draw_line((100, 196), (156, 196), WHITE), write(p)),
    "printed twice": lambda p: (write(p), p.insert_text((100.4, 200.3), "Fee: 9,275.")),
    "printed four times": lambda p: draw(
        p, " ".join(f"q 1 0 0 1 {x} {y} cm {TYPED} Q" for x in (0.3, 0) for y in (0, 0.3))
    ),
    "with a shadow": lambda p: (p.insert_text((101, 201), "Fee: 9,275.", color=0.6), write(p)),
}


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("how", HIDDEN)
def test_hidden_text_is_in_no_reading(page, how, rotation):
    page.insert_text((100, 100), "Due")
    HIDDEN[how](page)
    page.set_rotation(rotation)
    page = reopened(page)
    assert survey(page).text == "Due"
    assert [word.text for word in words(page)] == ["Due"]
    assert [text for _, _, text in locate(page).runs] == ["Due"]


@pytest.mark.parametrize("rotation", [0, 270])
@pytest.mark.parametrize("how", SHOWN)
def test_text_that_can_be_seen_is_read_once(page, how, rotation):
    SHOWN[how](page)
    page.set_rotation(rotation)
    assert text_of(page) == "Fee: 9,275."


def test_plain_text_within_a_drawn_frame_needs_no_painting(page, monkeypatch):
    draw(page, f"{frame(450)} W* n {TYPED}")
    monkeypatch.delattr("pymupdf.mupdf.fz_new_draw_device")
    assert text_of(page) == "Fee: 9,275."


def test_words_tell_their_fonts(page):
    for x, font in ((100, "tibo"), (130, "tiit"), (160, "helv")):
        page.insert_text((x, 200), "word", fontname=font)
    fonts = [word.font for line in read_sheet(reopened(page)).lines for word in line.words]
    assert [(font.bold, font.italic) for font in fonts] == [(1, 0), (0, 1), (0, 0)]
    assert fonts[2].name == "Helvetica"


def test_a_correction_takes_the_place_of_what_it_covers(page):
    page.insert_text(AT, "Pay 5,730.00 by May")
    [old] = page.search_for("5,730.00")
    page.draw_rect(old, None, WHITE)
    page.insert_text((old.x0, 200), "2,415.00")
    assert text_of(page) == "Pay 2,415.00 by May"


def test_white_text_gains_nothing_from_black_text_in_its_place(page):
    page.insert_text(AT, "Pay 9,275", color=WHITE)
    page.insert_text(AT, "Pay 1,840")
    assert text_of(page) == "Pay 1,840"


@pytest.mark.parametrize("hiding", [{"render_mode": 3}, {"overlay": False}])
def test_a_scans_layer_is_kept_but_for_what_is_blacked_out(hiding):
    page = pymupdf.open().new_page(width=320, height=370)
    page.insert_image(page.rect, stream=png(scan()))
    for row, line in enumerate(LETTER):
        page.insert_text((30, 113 + 20 * row), line, fontsize=13, **hiding)
    page.draw_rect(page.search_for("Bicycles")[0] + (-1, 0, 1, 0), fill=BLACK)
    sheet = read_sheet(reopened(page))
    assert sheet.is_scan_layer
    assert sheet.text.split() == " ".join(LETTER).replace("Bicycles", "").split()


def test_unpainted_text_on_a_plain_picture_is_no_scans_layer(page):
    page.insert_image(page.rect, stream=png(Image.new("RGB", (50, 40), "ivory")))
    write(page, render_mode=3)
    assert text_of(page) == ""


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize(
    "strike",
    [
        lambda p, r: p.draw_line((r.x0, 196.5), (r.x1, 196.5)),
        lambda p, r: p.draw_line((r.x0 - 1, 197.5), (r.x1 + 1, 195.5), (1, 0, 0)),
        lambda p, r: p.draw_rect((r.x0, 196.6, r.x1, 197.1), None, BLACK),
        lambda p, r: p.add_strikeout_annot(r),
    ],
    ids=["line", "slanted", "bar", "annotation"],
)
def test_struck_words_are_marked_and_are_no_evidence(page, strike, rotation):
    page.insert_text(AT, "Rent is about 450 380 euros")
    strike(page, page.search_for("about 450")[0])
    page.set_rotation(rotation)
    assert text_of(page) == "Rent is ~~about 450~~ 380 euros"
    assert [w.text for w in words(reopened(page))] == ["Rent", "is", "380", "euros"]


@pytest.mark.parametrize("mark", ["9", "b"])
def test_a_raised_mark_stays_apart_even_if_drawn_last(page, mark):
    page.insert_text(AT, "250")
    page.insert_text((100, 300), "Notes")
    page.insert_text((118.5, 196), mark, fontsize=7)
    assert text_of(page) == {"9": "250⁹\nNotes", "b": "250ᵇ\nNotes"}[mark]


@pytest.mark.parametrize(("base", "text"), [("101", "101₂"), ("SOS", "SOS2")])
def test_a_lowered_figure_stays_apart_from_a_number(page, base, text):
    page.insert_text(AT, base)
    page.insert_text((100 + pymupdf.get_text_length(base), 202.5), "2", fontsize=7)
    assert text_of(page) == text


def add_field(page, kind, box, value, **more):
    widget = pymupdf.Widget()
    widget.field_name, widget.rect, widget.field_value = f"f{box}", pymupdf.Rect(box), value
    widget.field_type = getattr(pymupdf, f"PDF_WIDGET_TYPE_{kind}")
    widget.text_fontsize = 11
    vars(widget).update(more)
    return page.add_widget(widget)


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_forms_entries_stand_beside_their_labels(page, rotation):
    for row, label in enumerate(["Boat", "Pier", "Size", "PIN", "Paid by"]):
        page.insert_text((50, 62 + 50 * row), label)
    add_field(page, "TEXT", (120, 50, 300, 66), "Grey Petrel")
    add_field(page, "COMBOBOX", (120, 100, 300, 116), "East", choice_values=["North", "East"])
    add_field(page, "LISTBOX", (120, 150, 300, 190), "Large", choice_values=["Small", "Large"])
    add_field(page, "TEXT", (120, 200, 300, 216), "7731", field_flags=1 << 13)
    for x, label in ((120, "card"), (220, "cash")):
        page.insert_text((x + 16, 262), label)
        button = add_field(page, "CHECKBOX", (x, 252, x + 12, 264), label == "cash")
        page.parent.xref_set_key(button.xref, "Ff", str(pymupdf.PDF_BTN_FIELD_IS_RADIO))
    page.set_rotation(rotation)
    assert [" ".join(line.split()) for line in text_of(page).splitlines()] == [
        "Boat Grey Petrel",
        "Pier East",
        "Size Large",
        "PIN",
        "Paid by [ ] card [x] cash",
    ]


@pytest.mark.parametrize(
    "tick",
    [
        lambda p: (add_field(p, "CHECKBOX", (100, 252, 112, 264), True), p.parent.bake()),
        lambda p: p.draw_polyline([(102, 258), (105, 262), (111, 253)]),
        lambda p: p.insert_text((102, 262), "X"),
    ],
    ids=["flattened", "drawn", "typed"],
)
def test_a_printed_forms_tick_stays_with_its_choice(page, tick):
    for y, label in ((232, "Summer berth"), (252, "Winter berth")):
        page.insert_text((120, y + 10), label)
        page.draw_rect((100, y, 112, y + 12))
    tick(page)
    assert text_of(page.parent[0]) == "[ ]  Summer berth\n[x]  Winter berth"


@pytest.mark.parametrize("kind", ["box", "ring"])
def test_a_browsers_printed_ticks_are_read(page, kind):
    page.insert_text((120, 242), "Summer berth\nWinter berth", lineheight=20 / 11)
    page.draw_rect((100, 232, 112, 244), radius=0.2 if kind == "box" else 0.5)
    if kind == "box":
        page.draw_rect((100, 252, 112, 264), None, (0, 0.4, 1), radius=0.2)
        page.draw_polyline([(102, 258), (105, 261), (110, 254)], WHITE)
    else:
        page.draw_circle((106, 258), 6)
        page.draw_circle((106, 258), 3.5, None, (0, 0.4, 1))
    assert text_of(page) == "[ ]  Summer berth\n[x]  Winter berth"


def test_a_round_icon_is_no_tick(page):
    page.insert_text((120, 262), "Next")
    page.draw_circle((106, 258), 6)
    page.draw_polyline([(104, 254), (108, 258), (104, 262)])
    assert text_of(page) == "Next"


def test_a_shadow_leaves_no_narrow_letters_behind(page):
    page.insert_text((101.3, 201), "Balance still due", color=0.6)
    page.insert_text(AT, "Balance still due")
    assert text_of(page) == "Balance still due"


def test_a_figure_stays_apart_from_the_right_to_left_cell_beside_it(page):
    writer = pymupdf.TextWriter(page.rect)
    _, end = writer.append((50, 100), "2")
    writer.append(end + pymupdf.Point(5, 0), "שולחן"[::-1])
    writer.write_text(page)
    assert text_of(page) == "שולחן 2"


def test_comments_follow_the_text(page):
    page.insert_text(AT, "The crane comes in May")
    page.add_text_annot((50, 50), "Ask\rthe office").set_info(title="Ana")
    page.add_highlight_annot(page.search_for("in May")).set_info(content="Now June")
    page.add_text_annot((50, 90), "Withdrawn").set_flags(pymupdf.PDF_ANNOT_IS_HIDDEN)
    page.add_text_annot((50, 130), "Draft").set_oc(page.parent.add_ocg("Review", on=False))
    page.add_freetext_annot((100, 300, 300, 320), "Typed on the page")
    page.add_file_annot((400, 50), b"1,2", "fees.csv")
    assert text_of(page).splitlines() == [
        "The crane comes in May",
        "Typed on the page",
        "Comment by Ana: Ask the office",
        "Comment on “in May”: Now June",
        "Attached file, not read: fees.csv",
    ]


def test_prices_that_are_drawn_as_a_column_stay_beside_their_items(page):
    page.insert_text((50, 100), "Soup\nCheese toastie\nTea")
    page.insert_text((300, 100), "$6.50\n$8.25\n$4.00")
    assert text_of(page) == "Soup  $6.50\nCheese toastie  $8.25\nTea  $4.00"


def test_a_charts_figures_stay_out_of_the_prose_beside_them(page):
    prose = "The fees have risen in\neach of the last three\nyears, as the chart shows"
    page.insert_text((50, 100), prose)
    page.insert_text((300, 100), "30\n20\n10")
    assert text_of(page) == f"{prose}\n30\n20\n10"


def test_a_wrapped_page_number_stays_in_its_column_of_an_index(page):
    page.insert_text((50, 100), "Anchors, 12\nBerths, 245")
    page.insert_text((300, 100), "Mooring fees and other charges,\n363")
    assert text_of(page).splitlines()[1:] == [
        "Berths, 245",
        "Mooring fees and other charges,",
        "363",
    ]


@pytest.mark.parametrize(
    ("left_to_right", "meant"),
    [
        (".2024 תנשב Windows 11 רובע 1,250.50 ריחמה", "המחיר 1,250.50 עבור Windows 11 בשנת 2024."),
        ("25% (סמ ילב) 03-1234567 ןופלט", "טלפון 03-1234567 (בלי מס) 25%"),
        ("%15 ةبسنب رﻻود 350 رعسلا", "السعر 350 دولار بنسبة 15%"),
        ("The words םלוע םולש mean hello", "The words שלום עולם mean hello"),
    ],
)
def test_right_to_left_text_is_in_the_order_of_reading(page, left_to_right, meant):
    writer = pymupdf.TextWriter(page.rect)
    writer.append((50, 100), left_to_right)
    writer.write_text(page)
    assert text_of(page) == meant
