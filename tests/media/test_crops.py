import pytest
from PIL import Image

from vlm_demo.media.crops import marked_crop


@pytest.mark.parametrize("box", [(0.9, 0.95, 1, 1), (0, 0, 0.1, 0.05), (0.4, 0.5, 0.5, 0.55)])
def test_a_crop_holds_its_whole_region_and_nothing_beyond_the_page(user_files, tmp_path, box):
    page = Image.new("RGB", (1000, 800), "white")
    page.paste(
        "blue", tuple(round(edge * side) for edge, side in zip(box, page.size * 2, strict=True))
    )
    page.save(tmp_path / "page.png")
    file = user_files.open(user_files.attach(tmp_path / "page.png", "page.png"), {})
    crop = marked_crop(file.media, 1, box)
    counts = {colour: count for count, colour in crop.getcolors()}
    assert counts.pop((0, 0, 255)) == 100 * 40
    assert counts.keys() == {(255, 255, 255), (234, 88, 12)}
    assert crop.width == 500 and crop.height <= 110
