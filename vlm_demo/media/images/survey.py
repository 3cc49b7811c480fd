"""Finding a picture file's pages, and checking that it is whole and within the limits."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import IO

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile as PillowFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.TiffImagePlugin import TiffImageFile

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.geometry import Size, turned, with_square_pixels
from vlm_demo.media.refusals import check_page_count, check_pixels

_EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUICKLY_DECODED_PIXELS = 16_000_000
_QUICK_FORMATS = ("JPEG", "MPO", "BMP")  # at any size, given draft mode
_TIFF_THUMBNAIL_OR_MASK = 0b101
_MP_ENTRIES = 0xB002


@dataclass(frozen=True)
class Page:
    frame: int
    size: Size  # upright
    shown_size: Size  # the same, unless its pixels are not square
    turn: Image.Transpose | None = None  # what is left to do after decoding


def survey(
    image: PillowFile, name: str, file_size: int, limits: Limits
) -> tuple[list[Page], tuple[str, ...]]:
    """The pages, and notes on what is left unread."""
    check_pixels(name, image.size, limits)
    if isinstance(image, TiffImageFile):
        return _survey_tiff(image, name, file_size, limits)
    if image.format == "HEIF" and image.fp:
        _check_boxes(image.fp, file_size)
    frame, size, notes = image.tell(), image.size, _unread_frames(image, name)
    _try_decoding(image)
    turn = _exif_turn(image)  # only now, since a PNG's EXIF may follow its pixels
    return [Page(frame, turned(size, turn), turned(size, turn), turn)], notes


def _try_decoding(image: PillowFile) -> None:
    """Find damage now, while the file can still be dropped, as far as that is quick."""
    image.draft(None, (1, 1))
    if image.format in _QUICK_FORMATS or image.width * image.height <= _QUICKLY_DECODED_PIXELS:
        image.load()
    else:
        image.verify()


def _check_boxes(file: IO[bytes], file_size: int) -> None:
    """A cut-off HEIF still opens, and its thumbnail may even decode, but its data box overruns."""
    start = 0
    while start + 16 <= file_size:
        file.seek(start)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8:  # the box runs to the end of the file
            return
        start += length
        if kind == b"mdat" and start > file_size:
            raise OSError("the file is truncated")


def _exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow reports AVIF's rotation as EXIF; pillow-heif applies HEIF's and resets the tag."""
    try:
        # The base class's method, because the PNG one decodes the picture.
        return _EXIF_TURNS.get(Image.Image.getexif(image).get(Tag.Orientation, 1))
    except Exception:  # broken metadata is no reason to refuse good pixels
        return None


def _unread_frames(image: PillowFile, name: str) -> tuple[str, ...]:
    if not getattr(image, "is_animated", False):
        return ()
    if isinstance(image, MpoImageFile) and not _holds_other_views(image):
        return ()
    if image.format in ("HEIF", "MPO"):
        return (f"{name} holds several pictures; only the main one was read.",)
    return (f"{name} is animated; only its first frame was read.",)


def _holds_other_views(image: MpoImageFile) -> bool:
    """Most extra frames in a camera's JPEG are only previews or gain maps of the first."""
    entries = image.mpinfo[_MP_ENTRIES] if image.mpinfo else []
    return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)


def _survey_tiff(
    image: TiffImageFile, name: str, file_size: int, limits: Limits
) -> tuple[list[Page], tuple[str, ...]]:
    pages: list[Page] = []
    notes: tuple[str, ...] = ()
    try:
        for frame in _tiff_frames(image):
            check_page_count(name, frame + 1, limits)
            if frame and image.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
                continue
            page = _tiff_page(image, file_size)
            check_pixels(name, page.shown_size, limits)
            pages.append(page)
    except InputError:
        raise
    except Exception:
        if not pages:
            raise
        notes = (f"{name} is damaged after page {len(pages)}; the rest was not read.",)
    image.seek(0)
    _try_decoding(image)
    return pages, notes


def _tiff_frames(image: TiffImageFile) -> Iterator[int]:
    """Seek to each frame in turn; `n_frames` would read them all before any limit applied."""
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            return
        yield frame


def _tiff_page(image: TiffImageFile, file_size: int) -> Page:
    tags = image.tag_v2
    offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
    lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
    if any(offset + length > file_size for offset, length in zip(offsets, lengths, strict=False)):
        raise OSError("the file is truncated")
    stored = (tags[Tag.ImageWidth], tags[Tag.ImageLength])
    shown = with_square_pixels(stored, _pixel_aspect(image))
    # Pillow turns a TIFF as it decodes, so only the size is turned here.
    turn = (
        _exif_turn(image) if "xmp" in image.info else _EXIF_TURNS.get(tags.get(Tag.Orientation, 1))
    )
    return Page(image.tell(), turned(stored, turn), turned(shown, turn))


def _pixel_aspect(image: TiffImageFile) -> float:
    """A standard fax has 204×98 dots an inch. Slight or absurd differences are ignored."""
    across, down = (float(image.tag_v2.get(tag, 0)) for tag in (Tag.XResolution, Tag.YResolution))
    if across > 0 and down > 0 and 1.25 < max(across, down) / min(across, down) < 5:
        return down / across
    return 1
