"""From pixels of any depth, range, profile and transparency to opaque 8-bit grey or sRGB."""

import io
import math
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import product

import numpy as np
from PIL import Image, ImageCms, ImageFilter
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile as PillowFile

Reopen = Callable[[], AbstractContextManager[PillowFile]]

_BAND_ROWS = 256
_FULL_16_BIT = 65535
_NARROW = 0.25  # of the full range: what a 14-bit sensor fills
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_MID_TONES = np.array([list(product((64, 128, 192), repeat=3))], dtype=np.uint8)
_MISLEADING_SHIFT = 20  # mean change of the mid-tones, out of 255
_LOST_ON_BLACK, _LOST_ON_WHITE = 70, 215  # brightness
_NEGLIGIBLE_SHARE = 0.05
_SAMPLE_PIXELS = 1_000_000
_PQ, _HLG = 16, 18  # by their numbers in ITU-T H.273
HDR_CURVES = (_PQ, _HLG)
_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    dtype=np.float32,
)
_PAPER_WHITE_NITS = 203
_KNEE = 0.6  # of paper white; brighter light is compressed instead of clipped
# The first colour box of a HEIC or AVIF (later ones may be a gain map's), or a PNG's colour chunk.
_COLOUR_TAG = re.compile(rb"(?:colrnclx..\0|\0\0\0\x04cICP.)(.)|colr(?:prof|rICC)", re.DOTALL)


def transfer_in(header: bytes) -> int:
    """The transfer curve that a picture file declares, which Pillow does not report; or 0."""
    found = _COLOUR_TAG.search(header)
    return ord(found[1]) if found and found[1] else 0


def to_8_bit(image: PillowFile, transfer: int, reopen: Reopen) -> Image.Image:
    """Decode `image` without clipping; `reopen` gives the same frame again, not yet decoded."""
    if transfer in HDR_CURVES:
        picture = Image.fromarray(tone_map(np.asarray(image.convert("RGB")), transfer))
    elif image.mode == "F" or image.mode.startswith("I"):
        picture = _deep_grey(image)
    elif image.mode in ("RGB", "RGBA") and ";16" in _raw_mode(image):
        picture = _deep_colour(image, reopen)
    else:
        image.load()
        return image
    if image.mode == "RGBA":
        picture.putalpha(image.getchannel("A"))
    return picture


def to_grey_or_rgb(image: Image.Image) -> Image.Image:
    """Grey stays grey, which takes a quarter of the memory until it has been scaled."""
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = _flattened(image.convert("RGBA"))
    if image.mode in ("1", "L"):
        return image.convert("L")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, TypeError):  # broken, or written for another mode
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(source, srgb, image.mode, "RGB")
            if image.mode == "CMYK" or _shifts_colours(transform):
                return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def tone_map(rgb: np.ndarray, transfer: int) -> np.ndarray:
    """8-bit sRGB from 8- or 16-bit pixels on one of `HDR_CURVES`."""
    nits = _nits(np.linspace(0, 1, np.iinfo(rgb.dtype).max + 1), transfer)
    light_by_code = (nits / _PAPER_WHITE_NITS).astype(np.float32)

    def compress(band: np.ndarray) -> np.ndarray:
        light = np.maximum(light_by_code[band] @ _BT2020_TO_SRGB.T, 0)
        excess = np.maximum(light - _KNEE, 0)
        return (np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)) ** (1 / 2.2)

    return _in_bands(rgb, compress)


def _nits(signal: np.ndarray, transfer: int) -> np.ndarray:
    """With the constants of ITU-R BT.2100. Phones record HLG, here for a 1,000-nit display."""
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _in_bands(values: np.ndarray, to_shares: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Convert a few rows at a time, since a whole photo in floats can take gigabytes."""
    result = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _BAND_ROWS):
        result[top : top + _BAND_ROWS] = np.rint(255 * to_shares(values[top : top + _BAND_ROWS]))
    return result


def _deep_grey(image: PillowFile) -> Image.Image:
    values = np.asarray(image)
    tiff_tags = getattr(image, "tag_v2", {})
    if values.dtype == np.int32 and tiff_tags.get(Tag.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow has no unsigned 32-bit mode
    grey = _scaled(values, 1 if image.mode == "F" else _FULL_16_BIT)
    if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    picture = Image.fromarray(grey)
    if "transparency" in image.info:
        picture.putalpha(Image.fromarray(values != image.info["transparency"]))
    return picture


def _deep_colour(image: PillowFile, reopen: Reopen) -> Image.Image:
    """Pillow keeps each sample's high byte, which is right unless the range is narrow."""
    has_low_bytes = _raw_mode(image)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")
    high = np.asarray(image)[..., :3]
    clear_colour = image.info.get("transparency")
    if np.ptp(high) > 255 * _NARROW and clear_colour is None:
        return image
    values = high.astype(np.uint16) << 8
    values |= _low_bytes(reopen) if has_low_bytes else high
    picture = Image.fromarray(_scaled(values, _FULL_16_BIT))
    if clear_colour is not None:
        picture.putalpha(Image.fromarray((values != clear_colour).any(axis=-1)))
    picture.info["icc_profile"] = image.info.get("icc_profile")
    return picture


def _raw_mode(image: PillowFile) -> str:
    """How the file lays out a pixel, such as `RGB;16B`. Only PNG and TIFF go beyond 8 bits."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    args = image.tile[0].args
    return str(args[0] if isinstance(args, tuple) else args)


def _low_bytes(reopen: Reopen) -> np.ndarray:
    """Decoding with the opposite byte order makes Pillow keep the other byte of each sample."""
    with reopen() as image:
        raw_mode = _raw_mode(image)
        swapped = raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]
        image.tile = [
            tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
            for tile in image.tile
        ]
        return np.asarray(image)[..., :3]


def _scaled(values: np.ndarray, full_range: float) -> np.ndarray:
    """Over the format's whole range, unless the picture overflows it or uses little of it."""
    black, white = 0.0, full_range
    known = values[np.isfinite(values)].reshape(-1, 1) if values.dtype.kind == "f" else values
    if known.size and (known != known[0, 0]).any():  # more than one flat colour
        low, high = float(known.min()), float(known.max())
        if low < 0 or high > full_range or high - low <= full_range * _NARROW:
            black, white = low, high
    return _in_bands(
        values,
        lambda band: np.nan_to_num((band.astype(float) - black) / (white - black)).clip(0, 1),
    )


def _shifts_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether ignoring an RGB profile would mislead, as with linear light or ProPhoto.

    Profiles near sRGB are left alone, so that the model gets the pixels other tools would give it.
    """
    shifted = np.asarray(transform.apply(Image.fromarray(_MID_TONES)), dtype=np.int16)
    return bool(np.abs(shifted - _MID_TONES).mean() > _MISLEADING_SHIFT)


def _flattened(image: Image.Image) -> Image.Image:
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    canvas = Image.new("RGB", image.size, _background(image))
    canvas.paste(image, mask=alpha)
    return canvas


def _background(image: Image.Image) -> str:
    """White; black for light content; or grey for both light and dark."""
    sample = image.reduce(math.ceil(math.sqrt(image.width * image.height / _SAMPLE_PIXELS)))
    brightness = np.asarray(sample.convert("L"))
    alpha = sample.getchannel("A")
    visible = np.asarray(alpha)
    # A light pixel is lost only where it meets the background, not inside a darker outline.
    exposed = visible * (np.asarray(alpha.filter(ImageFilter.BoxBlur(1))) < 255)
    if _share(exposed, brightness > _LOST_ON_WHITE) < _NEGLIGIBLE_SHARE:
        return "white"
    # All dark pixels count, since a GIF's dark text often has a pale fringe around it.
    return "black" if _share(visible, brightness < _LOST_ON_BLACK) < _NEGLIGIBLE_SHARE else "grey"


def _share(weights: np.ndarray, chosen: np.ndarray) -> float:
    return float(weights[chosen].sum()) / max(float(weights.sum()), 1)
