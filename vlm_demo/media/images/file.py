"""An opened picture file."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile as PillowFile

from vlm_demo.core.limits import Limits
from vlm_demo.media import hdr
from vlm_demo.media.disk import FileVersion, open_binary, read_chunk
from vlm_demo.media.file import MediaFile
from vlm_demo.media.formats import Format
from vlm_demo.media.geometry import Size, fit_within, turned
from vlm_demo.media.images.colour import to_grey_or_rgb
from vlm_demo.media.images.decoders import allow_pixels, open_with_pillow
from vlm_demo.media.images.depth import load_as_8_bit
from vlm_demo.media.images.survey import Page, survey
from vlm_demo.media.refusals import decoding, page_of, too_many_pixels

# Quick reductions stop at this multiple of the wanted size, and leave the rest to a good filter.
_REDUCING_GAP = 2
_HEADER_BYTES = 65_536


class ImageFile(MediaFile):
    kind = "image"

    def __init__(
        self, version: FileVersion, name: str, file_format: Format, limits: Limits
    ) -> None:
        self.name = name
        self._path = version.path
        self._format = file_format
        self._limits = limits
        with decoding(name), self._open() as image:
            self._pages, self.notes = survey(image, name, version.size, limits)
        self.page_count = len(self._pages)
        self._transfer = 0
        if file_format in (Format.HEIF, Format.AVIF, Format.PNG):
            with open_binary(self._path, name) as file:
                self._transfer = hdr.transfer_in(read_chunk(file, _HEADER_BYTES, name))

    def size(self, page: int) -> tuple[float, float]:
        self._check_page(page)
        return self._pages[page - 1].size

    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        self._check_page(page)
        header = self._pages[page - 1]
        size = fit_within(header.shown_size, max_pixels)
        with decoding(page_of(self.name, page)):
            picture = self._decode(header, turned(size, header.turn))
        if header.turn is not None:
            picture = picture.transpose(header.turn)
        picture.info = {}  # nothing later may turn it again, or pass on where it was taken
        return picture

    def _decode(self, page: Page, size: Size) -> Image.Image:
        with self._open(page.frame) as image:
            drafted = image.draft(None, (size[0] * _REDUCING_GAP, size[1] * _REDUCING_GAP))
            if self._transfer in hdr.CURVES:
                picture = _tone_mapped(image, self._transfer)
            else:
                picture = load_as_8_bit(image, lambda: self._open(page.frame))
            picture = to_grey_or_rgb(picture)
            if picture.size != size:
                box = drafted[1] if drafted else None
                picture = picture.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)
            return picture.convert("RGB")

    @contextmanager
    def _open(self, frame: int | None = None) -> Iterator[PillowFile]:
        allow_pixels(self._limits.megapixels * 1e6)
        with open_binary(self._path, self.name) as file:
            try:
                image = open_with_pillow(file, self._format)
                if frame is not None and frame != image.tell():
                    image.seek(frame)
                yield image
            except Image.DecompressionBombError as error:
                raise too_many_pixels(self.name, self._limits) from error


def _tone_mapped(image: Image.Image, transfer: int) -> Image.Image:
    picture = Image.fromarray(hdr.tone_map(np.asarray(image.convert("RGB")), transfer))
    if image.mode == "RGBA":
        picture.putalpha(image.getchannel("A"))
    return picture
