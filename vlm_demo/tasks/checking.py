"""Holding a finished answer against its pages: where it stands, and whether to trust it."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.events import Status, Token
from vlm_demo.core.verdict import Evidence, Verdict
from vlm_demo.documents.boxes import read_shapes
from vlm_demo.documents.documents import Documents
from vlm_demo.documents.evidence import numbers_not_found
from vlm_demo.documents.matches import Match, find_matches
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.documents.support import Claim, row_doubts, supports, year_doubts
from vlm_demo.prompt.excerpts import WHOLE_PAGE, Ground, Grounds, cut_pages
from vlm_demo.tasks.evidence import is_document

CHECKING = Status("Checking the answer")

_MOST_REGIONS = 3
_LEAST_SHARED, _LEAST_RELEVANCE = 0.5, 0.5
_LEAST_PROBABILITY = 0.4
_CLOSE = 1.0  # in scores

Placed = tuple[Ground, Match]


@dataclass(frozen=True)
class AnswerCheck:
    """Confidence is high only if no test raises a doubt."""

    documents: Documents
    grounds: Grounds
    answer: str
    tokens: Sequence[Token]

    def run(self) -> Generator[Status, None, Verdict | None]:
        """None for pictures whose writing, if any, has no part in the answer."""
        files, answer = self.grounds.files, read_shapes(self.answer.rpartition("</think>")[2]).prose
        placed: list[Placed] = []
        for ground in files:
            placed += [(ground, match) for match in (yield from self._matches(ground))]
        placed.sort(key=lambda each: -each[1].score)
        given = [(ground, match) for ground, match in placed if match.page in ground.pages]
        claim = Claim(f"{self.grounds.context} {self.grounds.question}", answer)
        homes = {id(match): ground for ground, match in given}
        found = supports(claim, [match for _, match in given])
        if not (found or any(match.shared or match.relevance for _, match in given)):
            return self._unsupported(answer, has_text=bool(given))
        stands = bool(found) and claim.stands_in(found[0])
        regions = found[: 1 if stands else _MOST_REGIONS] or [given[0][1]]
        best, ground = regions[0], homes[id(regions[0])]
        not_found = self._not_found(answer)
        doubts = list(self._doubts(claim, ground, best, placed[0][1]))
        if not_found and stands:
            doubts.append("A number's sign is not as it is printed.")
        evidence = tuple(_evidence(homes[id(match)], match.page, match) for match in regions)
        reasons = tuple(doubts or self._merits(claim, best))
        return Verdict(
            "low" if doubts else "high", reasons, evidence, not_found, best.opinion or ""
        )

    def _unsupported(self, answer: str, has_text: bool) -> Verdict | None:
        """It rests on how the pages look, if on anything."""
        ground, not_found = self.grounds.files[0], self._not_found(answer)
        if not (not_found or any(is_document(each.file.attachment) for each in self.grounds.files)):
            return None
        why = "Nothing in the pages' text has to do with the question or the answer."
        why = why if has_text else "The pages have no text to check the answer against."
        return Verdict("low", (why,), (_evidence(ground, ground.pages[0]),), not_found)

    def _matches(self, ground: Ground) -> Generator[Status, None, Sequence[Match]]:
        """Pages that no search chose go by words alone, which needs no model to be downloaded."""
        if ground.matches is not None:
            return ground.matches
        pages = yield from cut_pages(self.documents, ground.file, ground.pages, CHECKING.text)
        matcher = self.documents.matcher if ground.search else Matcher()
        return find_matches(self.grounds.question, pages, matcher, self.grounds.context)

    def _not_found(self, answer: str) -> tuple[str, ...]:
        try:
            pages = [
                self.documents.words(ground.file.media, ground.file.key, page)
                for ground in self.grounds.files
                for page in ground.pages
            ]
        except VlmDemoError:
            return ()  # any number may be on the page that cannot be read
        return tuple(numbers_not_found(answer, pages))

    def _doubts(self, claim: Claim, ground: Ground, match: Match, leader: Match) -> Iterator[str]:
        if not (claim.numbers or claim.words):
            yield "The answer adds no number or word that could be looked up on the pages."
        elif not claim.stands_in(match):
            yield "The answer does not stand in any one passage of the pages."
        else:
            if match.passage.cells:
                yield from row_doubts(claim, match, quote=not ground.file.media.has_password)
            elif match.passage.kind == "figure":
                yield "The answer is one of a figure's labels, and which one is right is unchecked."
            else:
                yield from year_doubts(claim, match)
            if match.shared < _LEAST_SHARED and match.relevance < _LEAST_RELEVANCE:
                yield "The passage that holds the answer has little to do with the question."
            elif leader.score > match.score + _CLOSE:
                yield f"A passage on page {leader.page} matches the question better."
            if match.opinion is not None and not _agrees(claim, match.opinion):
                found = "another" if match.opinion else "no"
                yield f"A second reader finds {found} answer in the same passage."
        if (probability := self._probability(claim)) < _LEAST_PROBABILITY:
            yield f"The model hesitated: it gave a part of its answer only {probability:.0%}."
        if any(each.search and each.search.is_partial for each in self.grounds.files):
            yield "Some pages were not searched."

    def _merits(self, claim: Claim, match: Match) -> Iterator[str]:
        if match.passage.cells:
            column = " and the column" * bool(match.cells)
            yield f"The value stands in the row{column} that the question names."
        else:
            yield "The answer stands in the passage that best matches the question."
        if match.opinion:
            yield "A second reader finds the same answer there."
        if self.tokens:
            yield "The model did not hesitate over it."

    def _probability(self, claim: Claim) -> float:
        """Of the least likely token of the claim; how the model phrases it does not matter."""
        parts = [number.digits for number in claim.numbers] or claim.words
        own = (token for token in self.tokens if any(_is_part(token, part) for part in parts))
        return math.exp(min((token.logprob for token in own), default=0.0))


def _is_part(token: Token, word: str) -> bool:
    piece = token.data.decode(errors="ignore").strip().casefold()
    return piece in word if piece[:1].isdecimal() else len(piece) > 2 and word.startswith(piece[:4])


def _agrees(claim: Claim, opinion: str) -> bool:
    """The model may say more than the reader's few words, but no other number."""
    theirs = replace(claim, answer=opinion)
    if claim.numbers and theirs.numbers:
        return claim.share_in(opinion) == 1
    return theirs.share_in(claim.answer) > 0.5


def _evidence(ground: Ground, page: int, match: Match | None = None) -> Evidence:
    file, (box, text) = (
        ground.file,
        (match.passage.box, match.passage.sentence or match.passage.text)
        if match
        else (WHOLE_PAGE, ""),
    )
    attachment = file.attachment
    return Evidence(attachment.name, attachment.digest, page, box, text, file.media.has_password)
