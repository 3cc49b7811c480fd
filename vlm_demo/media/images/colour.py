"""From any 8-bit mode and colour profile to opaque grey or sRGB."""

import io
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from vlm_demo.media.images.transparency import flatten

_MID_TONES = np.array([list(product((64, 128, 192), repeat=3))], dtype=np.uint8)
_MISLEADING_SHIFT = 20  # mean change of the mid-tones, out of 255


def to_grey_or_rgb(image: Image.Image) -> Image.Image:
    """Grey stays grey, which takes a quarter of the memory until it has been scaled."""
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = flatten(image.convert("RGBA"))
    if image.mode in ("1", "L"):
        return image.convert("L")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _transform_to_srgb(profile, image.mode) if profile else None
    if transform and (image.mode == "CMYK" or _shifts_colours(transform)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, TypeError):  # broken, or written for another mode
        return None


def _shifts_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether ignoring an RGB profile would mislead, as with linear light or ProPhoto.

    Profiles near sRGB are left alone, so that the model gets the pixels other tools would give it.
    """
    shifted = np.asarray(transform.apply(Image.fromarray(_MID_TONES)), dtype=np.int16)
    return bool(np.abs(shifted - _MID_TONES).mean() > _MISLEADING_SHIFT)
