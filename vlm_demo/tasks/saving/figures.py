"""The pictures that stand for a conversation's files in its HTML export."""

from collections.abc import Iterable, Mapping

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.history.web_page import Figure
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.reply import Reply

_PIXELS = 1_200_000
_PAGES_OF_A_FILE = 12
_FRAMES = 4
_PICTURES_IN_ALL = 100  # it should still go by mail


class Figures:
    """For one export. A document is shown by the pages picked, and those that answers used."""

    def __init__(
        self, files: Files, passwords: Mapping[str, str], replies: Iterable[Reply]
    ) -> None:
        self._files = files
        self._passwords = passwords
        self._used = {(used.file, used.page) for reply in replies for used in reply.pages}
        self._left = _PICTURES_IN_ALL

    def of(self, file: Attachment) -> list[Figure]:
        if self._left <= 0:
            return [Figure(f"{file.name} is not shown, to keep this file small.")]
        try:
            figures = self._draw(file)
        except VlmDemoError as error:
            return [Figure(f"Not shown: {error}")]
        self._left -= len(figures)
        return figures

    def _draw(self, file: Attachment) -> list[Figure]:
        media = self._files.open(file, self._passwords).media
        if file.kind == "video":
            frames = media.frames(_FRAMES, _PIXELS // _FRAMES)
            return [Figure(f"{file.name} at {each.time_s:.1f} s", each.image) for each in frames]
        if file.page_count == 1:
            return [Figure(file.name, media.picture(1, _PIXELS))]
        used = {page for name, page in self._used if name == file.name and page <= file.page_count}
        pages = sorted(used.union(file.pages or ())) or [1]
        figures = [
            Figure(f"{file.name}, page {page} of {file.page_count:,}", media.picture(page, _PIXELS))
            for page in pages[:_PAGES_OF_A_FILE]
        ]
        if rest := pages[_PAGES_OF_A_FILE:]:
            figures.append(Figure(f"Not shown: {file.name}, pages {format_pages(rest)}"))
        return figures
