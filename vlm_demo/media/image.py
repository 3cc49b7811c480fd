"""An opened picture file: its pages, and whether it is whole and within the limits."""

import ctypes
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import IO, NamedTuple

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile as PillowFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.TiffImagePlugin import TiffImageFile

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media import pixels
from vlm_demo.media.disk import FileVersion, open_binary, read_head
from vlm_demo.media.file import MediaFile, check_page_count, check_pixels, decoding, too_many_pixels
from vlm_demo.media.geometry import EXIF_TURNS, Size, fit_within, turned, with_square_pixels

# Quick reductions stop at this multiple of the wanted size, and leave the rest to a good filter.
_REDUCING_GAP = 2
_HEADER_BYTES = 65_536
_QUICKLY_DECODED_PIXELS = 16_000_000
_QUICK_FORMATS = ("JPEG", "MPO", "BMP")  # at any size, given draft mode
_TIFF_THUMBNAIL_OR_MASK = 0b101
_MP_ENTRIES = 0xB002

# Remarks on broken metadata would be printed around the one sentence that the user should see.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
# So would libtiff's errors, which Pillow raises anyway. Some builds hide the function.
with suppress(OSError, AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
Image.init()


class _Page(NamedTuple):
    frame: int
    size: Size  # upright
    shown_size: Size  # the same, unless its pixels are not square
    turn: Image.Transpose | None = None  # what is left to do after decoding


class ImageFile(MediaFile):
    kind = "image"

    def __init__(self, version: FileVersion, name: str, file_format: str, limits: Limits) -> None:
        self.name = name
        self._version = version
        self._format = file_format
        self._limits = limits
        self._pages: list[_Page] = []
        with decoding(name), self._open() as image:
            check_pixels(name, image.size, limits)
            if isinstance(image, TiffImageFile):
                self._add_tiff_pages(image)
            else:
                self._add_main_picture(image)
        self.page_count = len(self._pages)
        self._transfer = 0
        if file_format in ("HEIF", "AVIF", "PNG"):
            self._transfer = pixels.transfer_in(read_head(version.path, name, _HEADER_BYTES))

    def size(self, page: int) -> tuple[float, float]:
        self._check_page(page)
        return self._pages[page - 1].size

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        self._check_page(page)
        frame, _, shown_size, turn = self._pages[page - 1]
        size = turned(fit_within(shown_size, max_pixels), turn)
        with decoding(f"Page {page} of {self.name}"), self._open(frame) as image:
            drafted = image.draft(None, (size[0] * _REDUCING_GAP, size[1] * _REDUCING_GAP))
            picture = pixels.to_8_bit(image, self._transfer, lambda: self._open(frame))
            picture = pixels.to_grey_or_rgb(picture)
            if picture.size != size:
                box = drafted[1] if drafted else None
                picture = picture.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)
            picture = picture.convert("RGB")
        picture.info = {}  # nothing later may turn it again, or pass on where it was taken
        return picture if turn is None else picture.transpose(turn)

    @contextmanager
    def _open(self, frame: int | None = None) -> Iterator[PillowFile]:
        """Read the header. Unlike `Image.open`, this tries no other format and keeps the error."""
        if Image.MAX_IMAGE_PIXELS:  # by default it refuses a 200-megapixel photo
            ours = math.ceil(self._limits.megapixels * 1e6)
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, ours)
        if self._format == "HEIF":
            from pillow_heif import HeifImageFile as decoder
        else:
            decoder, _ = Image.OPEN[self._format]
        with open_binary(self._version.path, self.name) as file:
            try:
                image = decoder(file)
                if frame is not None and frame != image.tell():
                    image.seek(frame)
                yield image
            except Image.DecompressionBombError as error:
                raise too_many_pixels(self.name, self._limits) from error

    def _add_main_picture(self, image: PillowFile) -> None:
        if self._format == "HEIF" and image.fp:
            _check_boxes(image.fp, self._version.size)
        if _has_other_frames(image):
            what = "is animated; only its first frame"
            if image.format in ("HEIF", "MPO"):
                what = "holds several pictures; only the main one"
            self.notes = (f"{self.name} {what} was read.",)
        frame, size = image.tell(), image.size
        _try_decoding(image)
        turn = _exif_turn(image)  # only now, since a PNG's EXIF may follow its pixels
        self._pages.append(_Page(frame, turned(size, turn), turned(size, turn), turn))

    def _add_tiff_pages(self, image: TiffImageFile) -> None:
        try:
            for frame in count():  # `n_frames` would read them all before any limit applied
                image.seek(frame)
                check_page_count(self.name, frame + 1, self._limits)
                if frame and image.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
                    continue
                self._pages.append(_tiff_page(image, self._version.size))
                check_pixels(self.name, self._pages[-1].shown_size, self._limits)
        except EOFError:
            pass
        except Exception as error:
            if isinstance(error, InputError) or not self._pages:
                raise
            last = len(self._pages)
            self.notes = (f"{self.name} is damaged after page {last}; the rest was not read.",)
        image.seek(0)
        _try_decoding(image)


def _has_other_frames(image: PillowFile) -> bool:
    """Most extra frames in a camera's JPEG are only previews or gain maps of the first."""
    if not isinstance(image, MpoImageFile):
        return getattr(image, "is_animated", False)
    entries = image.mpinfo[_MP_ENTRIES] if image.mpinfo and image.is_animated else []
    return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)


def _tiff_page(image: TiffImageFile, file_size: int) -> _Page:
    tags = image.tag_v2
    offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
    lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
    if any(offset + length > file_size for offset, length in zip(offsets, lengths, strict=False)):
        raise OSError("the file is truncated")
    shown = stored = (tags[Tag.ImageWidth], tags[Tag.ImageLength])
    # A standard fax has 204×98 dots an inch. Slight or absurd differences are ignored.
    across, down = (float(tags.get(tag, 0)) for tag in (Tag.XResolution, Tag.YResolution))
    if across > 0 and down > 0 and 1.25 < max(across, down) / min(across, down) < 5:
        shown = with_square_pixels(stored, down / across)
    # Pillow turns a TIFF as it decodes, so only the size is turned here.
    turn = (
        _exif_turn(image) if "xmp" in image.info else EXIF_TURNS.get(tags.get(Tag.Orientation, 1))
    )
    return _Page(image.tell(), turned(stored, turn), turned(shown, turn))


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
        return EXIF_TURNS.get(Image.Image.getexif(image).get(Tag.Orientation, 1))
    except Exception:  # broken metadata is no reason to refuse good pixels
        return None
