"""From a decoded frame to an upright sRGB picture."""

import struct

import av
from av.sidedata.sidedata import Type as SideData
from PIL import Image
from PIL.Image import Transpose

from vlm_demo.media import hdr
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
    is_hdr = frame.color_trc in hdr.CURVES
    rgb = frame.to_ndarray(
        width=width,
        height=height,
        format="rgb48le" if is_hdr else "rgb24",
        interpolation="BICUBIC",
        # PyAV keeps a scaler for each thread. One with threads of its own cannot be freed in a
        # forked process, where it would hang every later ZeroGPU lease.
        threads=1,
    )
    picture = Image.fromarray(hdr.tone_map(rgb, frame.color_trc) if is_hdr else rgb)
    return picture if turn is None else picture.transpose(turn)
