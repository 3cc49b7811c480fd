import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import Base as Tag

from tests.support.files import text_picture
from vlm_demo.core.errors import InputError

pillow_heif.register_heif_opener()

STORED_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture
def reopened(reader, tmp_path):
    def save_and_open(image, suffix, **options):
        path = tmp_path / f"a.{suffix}"
        image.save(path, **options)
        return reader.open(path, path.name)

    return save_and_open


def marked_picture(size=(96, 64)):
    """White with a red top left corner, so that every turn and flip looks different."""
    image = Image.new("RGB", size, "white")
    image.paste("red", (0, 0, size[0] // 2, size[1] // 2))
    return image


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).mean()


def orientation_exif(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif.tobytes()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def write_deep_colour(path, values):
    """Pillow cannot write 16-bit colour; FFmpeg can."""
    codec, pixel_format = ("png", "rgb48be") if path.suffix == ".png" else ("tiff", "rgb48le")
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *values.shape[:2], pixel_format
    encoder.options = {"compression_algo": path.stem} if codec == "tiff" else {}
    frame = av.VideoFrame.from_ndarray(values.astype(np.uint16), format="rgb48le")
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode())))
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tiff", "avif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_plain_picture_within_the_budget_is_untouched(reopened, tmp_path, suffix, mode):
    noise = np.random.default_rng(0).integers(100, 140, (64, 96, 3), dtype=np.uint8)
    file = reopened(Image.fromarray(noise).convert(mode), suffix)
    with Image.open(tmp_path / file.name) as plain:
        expected = plain.convert("RGB")
    assert file.picture(1).tobytes() == file.picture(1, 96 * 64).tobytes() == expected.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_orientation_is_applied_exactly_once(reopened, suffix, orientation):
    stored = marked_picture().transpose(STORED_FOR_ORIENTATION[orientation])
    file = reopened(stored, suffix, exif=orientation_exif(orientation))
    assert file.size(1) == (96, 64)
    assert difference(ImageOps.exif_transpose(file.picture(1)), marked_picture()) < 8
    assert difference(file.picture(1, 48 * 32), marked_picture((48, 32))) < 8


def test_orientation_after_a_pngs_pixels_counts(reader, tmp_path):
    path = tmp_path / "a.png"
    marked_picture().transpose(STORED_FOR_ORIENTATION[6]).save(path)
    png = path.read_bytes()
    path.write_bytes(png[:-12] + png_chunk(b"eXIf", orientation_exif(6)[6:]) + png[-12:])
    assert difference(reader.open(path, "a").picture(1), marked_picture()) == 0


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_broken_metadata_does_not_spoil_a_picture(reopened, suffix):
    file = reopened(marked_picture(), suffix, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    assert difference(file.picture(1), marked_picture()) < 8


@pytest.mark.parametrize("size", [(1, 1), (31, 639), (9000, 1), (4032, 3024)])
@pytest.mark.parametrize("budget", [1, 3136, 500_000])
def test_scaling_keeps_within_the_budget_and_never_enlarges(reopened, size, budget):
    picture = reopened(Image.new("L", size), "jpg").picture(1, budget)
    most = min(budget, size[0] * size[1])
    assert 0.9 * most <= picture.width * picture.height <= most


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_text_on_transparency_stays_visible(reopened, mode, ink, background):
    image = Image.new("L", (640, 480), ink).convert(mode)
    image.putalpha(ImageOps.invert(text_picture("42").convert("L")))
    picture = reopened(image, "png").picture(1)
    assert picture.getpixel((0, 0)) == (background,) * 3
    assert picture.convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "png"), ("P", "gif"), ("L", "png"), ("RGB", "png")]
)
def test_white_on_a_transparent_colour_stays_visible(reopened, mode, suffix):
    image = Image.new("L", (20, 20), 250)
    image.paste(255, (5, 5, 15, 15))
    clear = (250, 250, 250) if mode == "RGB" else 250
    picture = reopened(image.convert(mode), suffix, transparency=clear).picture(1)
    assert (picture.getpixel((0, 0)), picture.getpixel((9, 9))) == ((0, 0, 0), (255, 255, 255))


def test_black_and_white_marks_together_go_on_grey(reopened):
    image = Image.new("RGBA", (60, 20))
    image.paste("black", (5, 5, 15, 15))
    image.paste("white", (35, 5, 45, 15))
    picture = reopened(image, "png").picture(1)
    assert [picture.getpixel((x, 9))[0] for x in (9, 25, 39)] == [0, 128, 255]


def test_white_inside_a_dark_outline_goes_on_white(reopened):
    image = Image.new("RGBA", (60, 60))
    image.paste("black", (5, 5, 55, 55))
    image.paste("white", (8, 8, 52, 52))
    assert reopened(image, "png").picture(1).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high", "expected"),
    [
        ("png", "<u2", 0, 65535, (0, 255)),
        ("png", "<u2", 50 * 257, 200 * 257, (50, 200)),
        ("png", "<u2", 291, 694, (0, 255)),
        ("png", "<u2", 128 * 257, 128 * 257, (128, 128)),
        ("tiff", ">u2", 0, 4095, (0, 255)),
        ("tiff", "<i4", -2e9, 2e9, (0, 255)),
        ("tiff", "<f4", 0.2, 0.8, (51, 204)),
        ("tiff", "<f4", -40, 900, (0, 255)),
    ],
)
def test_deep_grey_is_scaled_or_if_narrow_stretched(reopened, suffix, dtype, low, high, expected):
    ramp = np.linspace(low, high, 256).astype(dtype)[None]
    picture = reopened(Image.fromarray(ramp), suffix).picture(1)
    assert np.abs(np.asarray(picture)[0, :, 0] - np.linspace(*expected, 256)).max() <= 1.5


def test_values_that_are_not_finite_do_not_spoil_the_rest(reopened):
    values = np.array([[np.nan, np.inf, 10, 15, 30]], dtype=np.float32)
    picture = reopened(Image.fromarray(values), "tiff").picture(1)
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 255, 0, 64, 255]


@pytest.mark.parametrize("name", ["a.png", "raw.tiff", "deflate.tiff"])
@pytest.mark.parametrize("top", [1020, 65535])
def test_deep_colour_keeps_every_step(reader, tmp_path, name, top):
    steps = np.arange(256)
    expected = np.stack([steps, steps[::-1], steps * 0], axis=-1)[None]
    path = write_deep_colour(tmp_path / name, expected * (top // 255))
    assert difference(reader.open(path, name).picture(1), expected) == 0


@pytest.mark.parametrize("suffix", ["jpg", "tiff"])
def test_cmyk_keeps_its_colours(reopened, suffix):
    assert (
        difference(reopened(marked_picture().convert("CMYK"), suffix).picture(1), marked_picture())
        < 4
    )


def test_only_a_profile_far_from_srgb_changes_the_pixels(reopened):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    image = Image.new("RGB", (4, 4), (200, 100, 30))
    assert difference(reopened(image, "png", icc_profile=srgb).picture(1), image) == 0
    assert difference(reopened(image, "tiff", icc_profile=swapped).picture(1), (30, 100, 200)) < 2


@pytest.mark.parametrize(
    ("suffix", "note"),
    [
        *[
            (suffix, "is animated; only its first frame was read.")
            for suffix in ("gif", "png", "webp", "avif")
        ],
        ("heic", "holds several pictures; only the main one was read."),
        ("mpo", None),
    ],
)
def test_further_frames_are_not_pages(reopened, suffix, note):
    file = reopened(
        marked_picture(), suffix, save_all=True, append_images=[Image.new("RGB", (96, 64))]
    )
    assert (file.page_count, file.notes) == (1, (f"a.{suffix} {note}",) if note else ())
    assert difference(file.picture(1), marked_picture()) < 8


def test_each_tiff_page_has_its_own_size_and_mode(reopened):
    others = [Image.new("L", (30, 40), 77), Image.new("1", (8, 9), 1)]
    file = reopened(marked_picture(), "tiff", save_all=True, append_images=others)
    assert file.sizes() == [(96, 64), (30, 40), (8, 9)]
    assert [file.picture(page).getpixel((0, 0))[1] for page in (3, 1, 2)] == [255, 0, 77]


def test_a_cut_off_tiff_keeps_its_whole_pages(reader, tmp_path):
    path = tmp_path / "a.tiff"
    marked_picture().save(path, save_all=True, append_images=[marked_picture()] * 2)
    path.write_bytes(path.read_bytes()[:-5000])
    file = reader.open(path, "a.tiff")
    assert file.notes == ("a.tiff is damaged after page 2; the rest was not read.",)
    assert difference(file.picture(2), marked_picture()) == 0


def test_limits_cover_every_page_of_a_tiff(make_reader, tmp_path):
    path = tmp_path / "a.tiff"
    Image.new("1", (8, 8)).save(path, save_all=True, append_images=[Image.new("1", (2000, 600))])
    with pytest.raises(InputError, match="2000×600 pixels, over the limit of 1 megapixels"):
        make_reader(megapixels=1).open(path, "a")
    with pytest.raises(InputError, match="limit of 1 pages"):
        make_reader(pdf_pages=1).open(path, "a")


@pytest.mark.parametrize(("dpi", "shown"), [((204, 98), (204, 204)), ((204, 196), (204, 98))])
def test_a_fax_is_stretched_to_its_true_shape(reopened, dpi, shown):
    file = reopened(Image.new("1", (204, 98)), "tiff", compression="group4", dpi=dpi)
    assert (file.size(1), file.picture(1).size) == ((204, 98), shown)


def test_the_pixel_limit_comes_before_decoding(reader, tmp_path):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (tmp_path / "a").write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"no pixels"))
    with pytest.raises(InputError, match="60000×60000 pixels, over the limit of 210 megapixels"):
        reader.open(tmp_path / "a", "a")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "gif"])
def test_pillows_own_limit_refuses_nothing_below_ours(reopened, monkeypatch, suffix):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert reopened(marked_picture(), suffix).picture(1).size == (96, 64)


@pytest.mark.parametrize("suffix", ["png", "jpg", "heic"])
def test_a_large_cut_off_picture_is_refused_on_opening(reader, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("vlm_demo.media.image._QUICKLY_DECODED_PIXELS", 1)
    path = tmp_path / f"a.{suffix}"
    text_picture("42", (200, 200)).save(path)
    assert reader.open(path, "a").picture(1).size == (200, 200)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged or incomplete"):
        reader.open(path, "a")


def test_damage_in_a_later_page_names_that_page_and_prints_nothing(reader, tmp_path, capfd):
    path = tmp_path / "a.tiff"
    marked_picture().save(
        path, save_all=True, append_images=[marked_picture()], compression="tiff_adobe_deflate"
    )
    with Image.open(path) as image:
        image.seek(1)
        start = image.tag_v2[Tag.StripOffsets][0]
    contents = bytearray(path.read_bytes())
    contents[start : start + 8] = bytes(8)
    path.write_bytes(contents)
    with pytest.raises(InputError, match=r"Page 2 of a\.tiff is damaged"):
        reader.open(path, "a.tiff").picture(2)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", ["heic", "avif", "png"])
@pytest.mark.parametrize(("curve", "paper_white", "dark_grey"), [(16, 148, 64), (18, 191, 51)])
def test_an_hdr_photo_keeps_its_contrast(reader, tmp_path, suffix, curve, paper_white, dark_grey):
    image = Image.new("RGB", (64, 64), (paper_white,) * 3)
    image.paste((dark_grey,) * 3, (0, 0, 64, 32))
    path, chunks = tmp_path / f"a.{suffix}", PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, curve, 0, 1]))
    image.save(path, pnginfo=chunks, color_primaries=9, transfer_characteristics=curve)
    if suffix == "avif":  # Pillow's encoder always declares sRGB
        path.write_bytes(path.read_bytes().replace(b"nclx\0\1\0\r", b"nclx\0\t\0%c" % curve))
    picture = reader.open(path, "a").picture(1)
    assert min(picture.getpixel((32, 56))) > 220
    assert 35 < max(picture.getpixel((32, 8))) < 60
