"""An answer held against real pages."""

import pymupdf
import pytest

from vlm_demo.documents.documents import Documents
from vlm_demo.tasks.evidence import EvidenceTask, picture_meant


@pytest.fixture
def task(user_files):
    return EvidenceTask(user_files, Documents(), {})


def attach(task, path):
    return task.files.attach(path, path.name)


@pytest.mark.parametrize(
    ("rotation", "scanned"),
    [(90, False), (180, False), pytest.param(90, True, marks=pytest.mark.slow)],
)
def test_a_highlight_covers_its_ink_on_a_rotated_page(task, tmp_path, rotation, scanned):
    with pymupdf.open() as typed, pymupdf.open() as scan:
        page = typed.new_page(width=500, height=300)
        page.insert_text((30, 60), "Tonnes of apples picked in the orchard", fontsize=20)
        page.insert_text((330, 220), "4821", fontsize=28, color=(0.7, 0, 0))
        if scanned:
            pixels = page.get_pixmap(dpi=120)
            page = scan.new_page(width=500, height=300)
            page.insert_image(page.rect, pixmap=pixels)
        page.set_rotation(rotation)
        page.parent.save(tmp_path / "turned.pdf")
    file = attach(task, tmp_path / "turned.pdf")
    image = task.files.open(file, {}).picture(1, 150_000)
    red = [
        (x / image.width, y / image.height)
        for x in range(image.width)
        for y in range(image.height)
        if (pixel := image.getpixel((x, y)))[0] > pixel[1] + 120
    ]

    (mark,) = task.highlights("It is 4,821.", file, 1)
    left, top, right, bottom = mark.box
    assert sum(left <= x <= right and top <= y <= bottom for x, y in red) > 0.85 * len(red)
    assert (right - left) * (bottom - top) < 0.04


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("Where is the dog?", None),
        ("On page 9.", 1),
        ("The dog in Cat.png", 2),
        ("The dog in my cat.png", 3),
        ("On page 1 of cat.png", 2),
        ("On page 1", None),
        ("In a.pdf", None),
        ("On page 7", None),  # one page is the seventh, and another is numbered 7
        ("On page 9 and on page 30", None),
        ("On page 9 and 30", None),
        ("Find the dog from cat.png in the other picture", None),
        ("Find the dog from cat.png on page 9", None),
        ("Find the dog from cat.png in the left picture", None),
    ],
)
def test_boxes_go_on_the_only_picture_or_the_only_one_named(words, meant):
    pictures = [("a.pdf", 7, "5"), ("a.pdf", 9, "7"), ("cat.png", 1, ""), ("my cat.png", 1, "")]
    assert picture_meant(words, pictures) == meant
    assert picture_meant(words, pictures[:1]) == 0
