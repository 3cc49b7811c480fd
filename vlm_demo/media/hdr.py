"""High dynamic range, in a photo or a video frame, brought down to sRGB."""

import re

import numpy as np

_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    dtype=np.float32,
)
_PAPER_WHITE_NITS = 203
_KNEE = 0.6  # of paper white; brighter light is compressed instead of clipped
_BAND_ROWS = 256
# The first colour box of a HEIC or AVIF (later ones may be a gain map's), or a PNG's colour chunk.
_COLOUR_TAG = re.compile(rb"(?:colrnclx..\0|\0\0\0\x04cICP.)(.)|colr(?:prof|rICC)", re.DOTALL)


def transfer_in(header: bytes) -> int:
    """The transfer curve that a picture file declares, which Pillow does not report; or 0."""
    found = _COLOUR_TAG.search(header)
    return ord(found[1]) if found and found[1] else 0


def tone_map(rgb: np.ndarray, transfer: int) -> np.ndarray:
    """8-bit sRGB from 8- or 16-bit pixels on one of `CURVES`."""
    codes = np.linspace(0, 1, np.iinfo(rgb.dtype).max + 1)
    light_by_code = (CURVES[transfer](codes) / _PAPER_WHITE_NITS).astype(np.float32)
    result = np.empty(rgb.shape, np.uint8)
    for top in range(0, len(rgb), _BAND_ROWS):  # a whole photo in floats can take gigabytes
        light = np.maximum(light_by_code[rgb[top : top + _BAND_ROWS]] @ _BT2020_TO_SRGB.T, 0)
        excess = np.maximum(light - _KNEE, 0)
        light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
        result[top : top + _BAND_ROWS] = np.rint(255 * light ** (1 / 2.2))
    return result


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """The perceptual quantiser of HDR10, with the constants of ITU-R BT.2100."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """Hybrid log-gamma, which phones record, on a 1,000-nit display."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2


CURVES = {16: _pq_to_nits, 18: _hlg_to_nits}  # by their numbers in ITU-T H.273
