"""From a decoded frame to an upright sRGB picture."""

import struct

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorTrc
from PIL import Image
from PIL.Image import Transpose

from vlm_demo.media.geometry import Size, turned

# By whether the axes swap, and whether the stored x and y axes are reversed.
_TURNS = {
    (False, True, False): Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Transpose.ROTATE_180,
    (True, False, False): Transpose.TRANSPOSE,
    (True, True, False): Transpose.ROTATE_90,
    (True, False, True): Transpose.ROTATE_270,
    (True, True, True): Transpose.TRANSVERSE,
}
_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    dtype=np.float32,
)
_PAPER_WHITE_NITS = 203
_KNEE = 0.6  # of paper white; brighter light is compressed instead of clipped


def display_turn(frame: av.VideoFrame) -> Transpose | None:
    """What the display matrix asks for. `frame.rotation` would lose a front camera's mirroring."""
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return None
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
    if abs(x_to_y) > abs(x_to_x):
        return _TURNS.get((True, x_to_y < 0, y_to_x < 0))
    return _TURNS.get((False, x_to_x < 0, y_to_y < 0))


def to_picture(frame: av.VideoFrame, size: Size, turn: Transpose | None) -> Image.Image:
    """`size` is that of the upright result."""
    width, height = turned(size, turn)
    to_nits = _HDR_CURVES.get(frame.color_trc)
    rgb = frame.to_ndarray(
        width=width,
        height=height,
        format="rgb48le" if to_nits else "rgb24",
        interpolation="BICUBIC",
        # PyAV keeps a scaler for each thread. One with threads of its own cannot be freed in a
        # forked process, where it would hang every later ZeroGPU lease.
        threads=1,
    )
    if to_nits:
        nits_by_code = to_nits(np.linspace(0, 1, 65536)).astype(np.float32)
        rgb = _tone_map(nits_by_code[rgb.astype(np.uint16, copy=False)])
    picture = Image.fromarray(rgb)
    return picture if turn is None else picture.transpose(turn)


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """The perceptual quantiser of HDR10, with the constants of ITU-R BT.2100."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """Hybrid log-gamma, which phones record, on a 1,000-nit display."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2


def _tone_map(nits: np.ndarray) -> np.ndarray:
    light = np.maximum(nits @ _BT2020_TO_SRGB.T, 0) / _PAPER_WHITE_NITS
    excess = np.maximum(light - _KNEE, 0)
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    return np.rint(255 * light ** (1 / 2.2)).astype(np.uint8)


_HDR_CURVES = {int(ColorTrc.SMPTE2084): _pq_to_nits, int(ColorTrc.ARIB_STD_B67): _hlg_to_nits}
