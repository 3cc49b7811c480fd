"""The passages that bear on a question, which a small or slow model gets in place of pages."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from vlm_demo.backends.contract import Part, Picture
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.matches import Match
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.passages import Passage, passages_of
from vlm_demo.media.crops import cut
from vlm_demo.media.geometry import Box
from vlm_demo.prompt.files import OpenFile
from vlm_demo.prompt.page_search import FoundPages
from vlm_demo.prompt.sources import Piece, SentPassage, SentPicture, Source

WHOLE_PAGE: Box = (0.0, 0.0, 1.0, 1.0)

# Without these words, a small model sets out to derive a figure that it was given.
ASKING = "Question: {}\nAnswer with a short phrase from the context."

_PIXELS = 4_000_000  # of the page that a crop is cut from
_BEHIND_BY = 1.0  # for each passage of the budget, how far a score may trail the best
_FEW_WORDS, _UNLIKELY = 0.3, 0.1
_SLIDE = 1000  # characters, on a page that is much of it a picture
_PARAGRAPH = 160  # characters; shorter text may be part of a figure


@dataclass(frozen=True)
class Ground:
    """The pages of one file that an answer was given, whole or in part."""

    file: OpenFile
    pages: Sequence[int]
    matches: Sequence[Match] | None = None  # if they have been ranked already
    search: FoundPages | None = None  # which chose the pages


@dataclass(frozen=True)
class Grounds:
    """What an answer is checked against."""

    question: str
    files: Sequence[Ground]
    context: str = ""  # the earlier question that it leans on


def cut_pages(
    documents: Documents, file: OpenFile, pages: Sequence[int], doing: str
) -> Generator[Status, None, dict[int, list[Passage]]]:
    """Without the pages that cannot be read."""
    passages = {}
    for page in pages:
        yield Status(doing)
        try:
            words = documents.words(file.media, file.key, page)
            passages[page] = passages_of(words, file.media.size(page))
        except VlmDemoError:
            continue
    return passages


class ExcerptSource(Source):
    """A piece is a page's chosen passages, and for the best page perhaps a crop."""

    choice: FoundPages
    matches: Sequence[Match]

    def __init__(
        self,
        file: OpenFile,
        choice: FoundPages,
        matches: Sequence[Match],
        most: int,
        best_page: PageText,
    ) -> None:
        self.choice, self.matches = choice, matches
        self._is_slide = best_page.reason is not None and len(best_page.text) < _SLIDE
        least = matches[0].score - _BEHIND_BY * most
        self._chosen = [match for match in matches[:most] if match.score >= least]
        super().__init__(file, list(dict.fromkeys(match.page for match in self._chosen)))

    @property
    def pieces(self) -> list[Piece]:
        return [self.kept[number] for number in self.wanted if number in self.kept]

    def versions(self, number: int) -> Iterator[Piece]:
        own = [match for match in self._chosen if match.page == number]
        place = self.digest, self.name, number
        printed = self.choice.printed.get(number, "")
        passages = tuple(SentPassage(*place, printed, match.passage.box) for match in own)
        text = "\n".join(match.text for match in reversed(own))
        if number == self.wanted[0] and (box := self._figure()):
            image = cut(self.file.picture(number, _PIXELS), box)
            caption = f"{self.name}, {'part of ' * (box != WHOLE_PAGE)}page {number}"
            view = SentPicture(*place, caption, image, printed=printed, box=box)
            yield Piece((view,), text, passages=passages)
        yield Piece((), text, passages=passages)

    def parts(self, labelled: bool) -> list[Part]:
        """The best passage comes last, where a small model looks first."""
        pictures = [Picture(view.image, view.caption) for view in self.views]
        text = "\n".join(piece.text for piece in reversed(self.pieces))
        return [*pictures, f"Context{f' from {self.name}' * labelled}:\n{text}\n\n"]

    def _figure(self) -> Box | None:
        """What lies between the paragraphs above and below the best match, if that is no prose."""
        best = self.matches[0]
        if self._is_slide or (best.shared < _FEW_WORDS and best.relevance < _UNLIKELY):
            return WHOLE_PAGE  # the answer may be in what no text says
        are_labels = any(not cell.column for cell in best.passage.cells[1:])
        if best.passage.kind != "figure" and not are_labels:
            return None
        on_page = [match.passage for match in self.matches if match.page == best.page]
        left, top, right, bottom = best.passage.box
        prose = [
            each.box
            for each in on_page
            if each.kind == "text" and len(each.body) > _PARAGRAPH and each is not best.passage
        ]
        walls = [box for box in prose if box[0] < right and left < box[2]]
        top = max((box[3] for box in walls if box[3] <= top), default=0.0)
        bottom = min((box[1] for box in walls if box[1] >= bottom), default=1.0)
        walls = [box for box in prose if box[1] < bottom and top < box[3]]
        left = max((box[2] for box in walls if box[2] <= left), default=0.0)
        right = min((box[0] for box in walls if box[0] >= right), default=1.0)
        return left, top, right, bottom

    def _coverage_notes(self) -> list[str]:
        count = sum(len(piece.passages) for piece in self.pieces)
        read = f"{count} passage{'s' * (count > 1)}{' and a picture' * bool(self.views)}"
        seen = f"Read {read} from {self._among_all(self.choice.printed)}: {self.choice.how}."
        return [seen, *self.choice.notes]
