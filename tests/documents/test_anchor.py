import io
import os
import re
import subprocess

import pymupdf
import pytest
from PIL import Image

from vlm_demo.documents.anchor import Placed, anchor_text, locate

# What olmOCR 0.4.27 gives for `sample`, upright or with /Rotate.
OLMOCR = r"""Page dimensions: 612.0x792.0
[Image 72x392 to 272x492]
[Image 400x92 to 500x192]
[72x720]Sales \[draft\]
[320x600]Second column
[72x40]Footer
"""


def sample(path, rotation=0):
    png = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(png, "PNG")
    with pymupdf.open() as document:
        page = document.new_page(width=612, height=792)
        page.insert_text((72, 72), "Sales [draft]")
        for box in ((72, 300, 172, 400), (172, 300, 272, 400), (400, 600, 500, 700)):
            page.insert_image(box, stream=png.getvalue())
        page.insert_text((320, 192), "Second column")
        page.insert_text((72, 752), "Footer")
        page.set_rotation(rotation)
        document.save(path)
    return path


@pytest.mark.parametrize("rotation", [0, 90])
def test_the_anchor_is_olmocrs(tmp_path, rotation):
    with pymupdf.open(sample(tmp_path / "a.pdf", rotation)) as document:
        assert anchor_text(locate(document[0])) == OLMOCR


@pytest.mark.skipif("OLMOCR_PYTHON" not in os.environ, reason="needs a Python that has olmocr")
@pytest.mark.parametrize("rotation", [0, 90])
def test_olmocr_still_gives_the_recorded_anchor(tmp_path, rotation):
    program = (
        "import sys; from olmocr.prompts.anchor import get_anchor_text;"
        "print(get_anchor_text(sys.argv[1], 1, 'pdfreport', 6000), end='')"
    )
    command = [os.environ["OLMOCR_PYTHON"], "-c", program, sample(tmp_path / "a.pdf", rotation)]
    assert subprocess.check_output(command, text=True) == OLMOCR


def test_over_the_budget_the_edges_and_a_repeatable_spread_are_kept():
    runs = tuple((50 + n % 20, 700 - n, f"Line number {n}") for n in range(600))
    text = anchor_text(Placed((612, 792), (), runs), 1000)
    places = [tuple(map(int, found)) for found in re.findall(r"\[(\d+)x(\d+)\]", text)]
    assert 950 < len(text) <= 1000
    assert places == sorted(places)
    assert {y // 100 for _, y in places} == set(range(1, 8))
    assert "]Line number 0\n" in text
    assert "]Line number 599\n" in text
    assert text == anchor_text(Placed((612, 792), (), runs), 1000)


def test_a_long_run_loses_its_middle_at_spaces():
    run = " ".join(f"word{n}" for n in range(100))
    head, tail = anchor_text(Placed((1, 1), (), ((0, 0, run),))).split("]")[1].split(" ... ")
    assert (head.split()[-1], tail.split()[0]) == ("word17", "word83")
