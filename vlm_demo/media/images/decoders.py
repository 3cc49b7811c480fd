"""Pillow's decoder for each accepted format."""

import ctypes
import math
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ImageFile import ImageFile as PillowFile

from vlm_demo.media.formats import Format

# Remarks on broken metadata would be printed around the one sentence that the user should see.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
# So would libtiff's errors, which Pillow raises anyway. Some builds hide the function.
with suppress(OSError, AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)

_limit_lock = threading.Lock()


def _open_heif(file: BinaryIO) -> PillowFile:
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)


_DECODERS: dict[Format, Callable[[BinaryIO], PillowFile]] = {
    Format.JPEG: JpegImagePlugin.jpeg_factory,
    Format.PNG: PngImagePlugin.PngImageFile,
    Format.WEBP: WebPImagePlugin.WebPImageFile,
    Format.GIF: GifImagePlugin.GifImageFile,
    Format.BMP: BmpImagePlugin.BmpImageFile,
    Format.TIFF: TiffImagePlugin.TiffImageFile,
    Format.HEIF: _open_heif,
    Format.AVIF: AvifImagePlugin.AvifImageFile,
}


def open_with_pillow(file: BinaryIO, file_format: Format) -> PillowFile:
    """Read the header. Unlike `Image.open`, this tries no other format and keeps the error."""
    return _DECODERS[file_format](file)


def allow_pixels(count: float) -> None:
    """Raise Pillow's process-wide limit to ours; by default it refuses a 200-megapixel photo."""
    with _limit_lock:
        if Image.MAX_IMAGE_PIXELS is not None and count > Image.MAX_IMAGE_PIXELS:
            Image.MAX_IMAGE_PIXELS = math.ceil(count)
