"""One page of a file, with what has been worked out about it so far."""

from collections import Counter
from functools import cached_property

from PIL import Image

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.documents.anchor import Placed
from vlm_demo.documents.layout.reader import LaidOut, LayoutReader
from vlm_demo.documents.text_quality import needs_ocr, survey_page
from vlm_demo.media.file import MediaFile
from vlm_demo.media.pdf.file import PdfFile
from vlm_demo.tasks.transcribe.loops import words_of


class SourcePage:
    def __init__(self, media: MediaFile, number: int, layout: LayoutReader) -> None:
        self.media = media
        self.number = number
        self._layout = layout

    @cached_property
    def laid_out(self) -> LaidOut:
        return self._layout.read(self.media, self.number)

    @cached_property
    def second_opinion(self) -> LaidOut:
        """The layout method's reading, for checking a model's; empty if it has none."""
        try:
            return self.laid_out
        except VlmDemoError:
            return LaidOut()

    def comments(self) -> tuple[str, ...]:
        """The picture does not show them."""
        if not isinstance(self.media, PdfFile):
            return ()
        return self.media.run("vlm_demo.documents.text_layer:comments", self.number)

    def words(self) -> Counter[str]:
        return words_of(self.second_opinion.markdown)

    @cached_property
    def placed(self) -> Placed:
        if not isinstance(self.media, PdfFile):
            width, height = self.media.size(self.number)
            return Placed((width, height), ((0, 0, width, height),))
        placed: Placed = self.media.run("vlm_demo.documents.anchor:locate", self.number)
        if needs_ocr(survey_page(self.media, self.number)) == "nonsense":
            return Placed(placed.corner, placed.pictures)
        return placed

    def picture(self, longest_side: int, turn: int) -> Image.Image:
        picture = self.media.picture(self.number, 2 * longest_side**2)
        scale = longest_side / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        return picture.resize((width, height), Image.Resampling.LANCZOS).rotate(turn, expand=True)
