"""Bringing 16-bit, 32-bit and floating-point pictures down to 8 bits without clipping."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile as PillowFile

Reopen = Callable[[], AbstractContextManager[PillowFile]]

_FULL_16_BIT = 65535
_NARROW = 0.25  # of the full range: what a 14-bit sensor fills
_BAND_ROWS = 256
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def load_as_8_bit(image: PillowFile, reopen: Reopen) -> Image.Image:
    """Decode `image`; `reopen` gives the same frame again, not yet decoded."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey(image)
    if image.mode in ("RGB", "RGBA") and ";16" in _raw_mode(image):
        return _deep_colour(image, reopen)
    image.load()
    return image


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
    if image.mode == "RGBA":
        picture.putalpha(image.getchannel("A"))
    elif clear_colour is not None:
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
    black, white = _black_and_white(values, full_range)
    result = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _BAND_ROWS):  # a whole picture in floats can take gigabytes
        band = values[top : top + _BAND_ROWS].astype(np.float64)
        shares = np.nan_to_num((band - black) / (white - black)).clip(0, 1)
        result[top : top + _BAND_ROWS] = np.rint(shares * 255)
    return result


def _black_and_white(values: np.ndarray, full_range: float) -> tuple[float, float]:
    """The format's whole range, unless the picture overflows it or uses little of it."""
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)].reshape(-1, 1)
    if values.size == 0 or (values == values[0, 0]).all():  # one flat colour
        return 0, full_range
    low, high = float(values.min()), float(values.max())
    if low < 0 or high > full_range or high - low <= full_range * _NARROW:
        return low, high
    return 0, full_range
