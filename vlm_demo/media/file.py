"""What every opened picture, PDF and video offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from PIL import Image

from vlm_demo.core.errors import InputError
from vlm_demo.core.messages import FileKind
from vlm_demo.media.page_ranges import missing_page


@dataclass(frozen=True)
class Frame:
    time_s: float
    image: Image.Image


class MediaFile(ABC):
    """Holds no open file and may be shared between threads. Pages count from 1."""

    name: str
    kind: FileKind
    page_count: int = 1
    duration_s: float = 0.0
    # Sentences about anything left unread or repaired. Damage that `frames` meets is added.
    notes: tuple[str, ...] = ()

    @abstractmethod
    def size(self, page: int) -> tuple[float, float]:
        """Upright width and height in pixels, or in points for a PDF. Decodes nothing."""

    def sizes(self) -> list[tuple[float, float]]:
        return [self.size(page) for page in range(1, self.page_count + 1)]

    @abstractmethod
    def picture(self, page: int, max_pixels: int | None = None) -> Image.Image:
        """The page as upright 8-bit RGB, with square pixels (a fax is stretched to get them).

        Only a PDF page is ever enlarged to fill `max_pixels`.
        """

    def text(self, page: int) -> str:
        """A PDF page's text layer in reading order; other files have none."""
        self._check_page(page)
        return ""

    def frames(self, count: int, max_pixels: int | None = None) -> list[Frame]:
        """At most `count` distinct frames of one size, spread evenly over a video."""
        raise InputError(f"{self.name} is not a video, so it has no frames.")

    def _check_page(self, page: int) -> None:
        if not 1 <= page <= self.page_count:
            raise missing_page(str(page), self.page_count, self.name)
