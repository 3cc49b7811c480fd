"""Each Qwen generation's way of writing boxes and points, and where they land."""

from dataclasses import astuple

import pytest
from PIL import Image, ImageChops

from vlm_demo.backends.contract import Picture
from vlm_demo.backends.families import FAMILIES, traits_named
from vlm_demo.documents.boxes import Shape, on_picture, read_shapes


def ref(name):
    return f"<|object_ref_start|>{name}<|object_ref_end|>"


def box(corners):
    return f"<|box_start|>{corners}<|box_end|>"


@pytest.mark.parametrize(
    ("answer", "text", "shapes"),
    [
        (
            f"I see {ref('the dog')}{box('(10,20),(300,400)')} here.",
            "I see the dog [1] here.",
            [("the dog", 10, 20, 300, 400)],
        ),
        (
            ref("cats") + box("(1,2),(3,4)") + box("(5,6),(7,8)"),
            "cats [1] [2]",
            [("cats", 1, 2, 3, 4), ("cats", 5, 6, 7, 8)],
        ),
        (
            ref("EXIT") + "<|quad_start|>(10,5),(90,9),(88,30),(8,26)<|quad_end|>",
            "EXIT [1]",
            [("EXIT", 8, 5, 90, 30)],
        ),
        (f"Click {box('(50,60)')}", "Click [1]", [("", 50, 60, 50, 60)]),
        ("<ref>cup</ref><box>(9,8),(1,2)</box>", "cup [1]", [("cup", 1, 2, 9, 8)]),
        ("the dog(10,20),(300,400)", "the dog[1]", [("", 10, 20, 300, 400)]),
        (
            '```json\n[\n\t{"bbox_2d": [1, 2, 3, 4], "label": "猫", "colour": "grey"},\n'
            '\t{"label": "nose", "point_2d": [5.5, 6]}\n]\n```',
            "- 猫, grey [1]\n- nose [2]",
            [("猫, grey", 1, 2, 3, 4), ("nose", 5.5, 6, 5.5, 6)],
        ),
        ("{'bbox_2d': [1, 2, 3, 4], 'label': 'a'}", "- a [1]", [("a", 1, 2, 3, 4)]),
        (
            '```xml\n<points x1="1" y1="2" x2="3" y2="4" alt="eyes">eyes</points>\n```',
            "eyes [1] [2]",
            [("eyes", 1, 2, 1, 2), ("eyes", 3, 4, 3, 4)],
        ),
    ],
)
def test_markup_becomes_shapes_and_readable_text(answer, text, shapes):
    found = read_shapes(answer)
    assert found.text == text
    assert [astuple(shape) for shape in found.shapes] == shapes
    assert not any(character.isdigit() for character in found.prose)


def test_a_list_that_was_cut_short_keeps_its_whole_entries():
    found = read_shapes('```json\n[{"bbox_2d": [1, 2, 3, 4], "label": "a"}, {"bbox_2d": [5, 6')
    assert found.shapes == (Shape("a", 1, 2, 3, 4),)


def test_an_entry_with_no_place_stays_in_the_text():
    found = read_shapes('[{"point_2d": [1, 2], "label": "a"}, {"label": "no dog"}]')
    assert found.text == '- a [1]\n- {"label": "no dog"}'


@pytest.mark.parametrize(
    "answer",
    [
        '```json\n[{"total": [1, 2, 3, 4]}]\n```',
        '{"bbox_2d": [1, 2, 3], "label": "three values"}',
        "The line joins (1,2),(3,4).",
        '<points x1="4">half</points>',
    ],
)
def test_other_answers_are_left_as_written(answer):
    assert (read_shapes(answer).text, read_shapes(answer).shapes) == (answer, ())


def test_only_qwen_models_are_taken_to_give_boxes():
    titles = [each.title for each in FAMILIES if traits_named(each.title).gives_boxes]
    assert titles == ["Qwen2-VL", "Qwen2.5-VL", "Qwen3-VL"]


@pytest.mark.parametrize(
    ("family", "corners"),
    [
        ("Qwen2-VL", (250, 250, 500, 500)),
        ("Qwen2.5-VL", (200, 100, 400, 200)),
        ("Qwen3-VL", (250, 250, 500, 500)),
    ],
)
def test_each_convention_is_undone_with_its_padding(family, corners):
    placed = on_picture(
        Shape("a", *corners), traits_named(family).box_extent, (800, 200), (800, 400)
    )
    assert placed == Shape("a", 0.25, 0, 0.5, 0.5)


def test_a_shape_is_cut_to_the_picture_or_dropped():
    size = (100, 100)
    assert on_picture(Shape("", 50, 50, 130, 130), None, size, size).right == 1
    assert on_picture(Shape("", 110, 50, 130, 130), None, size, size) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "size"),
    [("qwen2_vl", (2000, 1500)), ("qwen2_5_vl", (6000, 40)), ("qwen3_vl", (6000, 40))],
)
def test_a_box_on_what_a_real_qwen_is_given_lands_on_the_same_spot(architecture, size):
    from tests.support.generation import family_of, request, user

    width, height = size
    image = Image.new("RGB", size, "white")
    image.paste("black", (width // 2, height // 4, width * 3 // 4, height * 3 // 4))
    family = family_of(architecture)
    (scaled,) = family.prepare(request(user(Picture(image), "?"), detail="low")).pictures
    assert scaled.size != size and (scaled.size != scaled.canvas) == (height == 40)

    given = ImageChops.invert(scaled.draw(image).convert("L"))
    corners = given.point(lambda value: value > 127).getbbox()
    if architecture != "qwen2_5_vl":
        corners = [round(1000 * v / side) for v, side in zip(corners, given.size * 2, strict=True)]
    (shape,) = read_shapes(f'{{"bbox_2d": {list(corners)}}}').shapes
    placed = on_picture(shape, family.traits.box_extent, scaled.size, scaled.canvas)
    assert astuple(placed)[1:] == pytest.approx((0.5, 0.25, 0.75, 0.75), abs=1 / min(scaled.size))
