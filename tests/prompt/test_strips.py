from itertools import pairwise

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from vlm_demo.prompt.sources import split_long_picture


@pytest.mark.parametrize("size", [(1, 1), (31, 639), (639, 31), (640, 480), (1000, 4000)])
def test_ordinary_and_small_pictures_stay_whole(size):
    image = Image.new("RGB", size)
    (part,) = split_long_picture(image, 8)
    assert part is image


@pytest.mark.parametrize(
    ("wide", "breadth", "max_parts", "count"),
    [(False, 690, 32, 16), (True, 90, 3, 3), (False, 1, 4, 4)],
)
def test_parts_overlap_and_cover_the_picture_in_order(wide, breadth, max_parts, count):
    row_numbers = np.arange(15420)
    rows = np.stack([row_numbers // 256, row_numbers % 256, row_numbers * 0], axis=-1)
    pixels = np.repeat(rows[:, None].astype(np.uint8), breadth, axis=1)
    parts = split_long_picture(
        Image.fromarray(pixels.swapaxes(0, 1) if wide else pixels), max_parts
    )

    def row_at(part, corner):
        high, low, _ = part.getpixel(corner)
        return high * 256 + low

    spans = [(row_at(part, (0, 0)), row_at(part, (-1, -1))) for part in parts]
    assert len(parts) == count
    assert (spans[0][0], spans[-1][1]) == (0, 15419)
    for (start, end), (next_start, _) in pairwise(spans):
        assert 0 < end - next_start < (end - start) / 8


def test_cuts_fall_between_lines_of_text():
    image = Image.new("RGB", (690, 6000), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    for top in range(10, 5950, 41):
        draw.text((10, top), f"Paying line {top} of the receipt", fill="black", font=font)
    parts = split_long_picture(image, 16)
    assert len(parts) == 6
    assert all((np.asarray(part)[[0, -1]] == 255).all() for part in parts)


def test_one_allowed_part_is_the_whole_picture():
    assert [part.size for part in split_long_picture(Image.new("RGB", (50, 9000)), 1)] == [
        (50, 9000)
    ]
