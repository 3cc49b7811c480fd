"""Which passage an answer came from, and the reasons to doubt that it is the one asked for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import pairwise

from vlm_demo.core.numbers import Number, find_numbers
from vlm_demo.documents.evidence import claimed_numbers, content_words
from vlm_demo.documents.grids import YEAR
from vlm_demo.documents.matches import Match
from vlm_demo.documents.search.terms import asked, terms

_MOST_OF_IT = 0.75
_HALF = 0.5
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z\d])|[。！？]")
_CLAUSE_END = re.compile(r"[,;] |[，；()]| (?:and|und|y|et|и) ")


@dataclass(frozen=True)
class Claim:
    """What an answer adds to its question: numbers, or failing those, words."""

    question: str
    answer: str

    @cached_property
    def numbers(self) -> list[Number]:
        given = _sizes(self.question)
        return [n for n in claimed_numbers(self.answer) if given.isdisjoint(map(abs, n.values))]

    @cached_property
    def words(self) -> set[str]:
        return content_words(self.answer) - content_words(self.question)

    def share_in(self, text: str) -> float:
        if self.numbers:
            printed = _sizes(text)
            held = [not printed.isdisjoint(map(abs, number.values)) for number in self.numbers]
            return sum(held) / len(held)
        return len(self.words & content_words(text)) / max(1, len(self.words))

    def stands_in(self, match: Match) -> bool:
        share = self.share_in(
            f"{match.passage.heading} {match.passage.sentence or match.passage.text}"
        )
        return share >= (1 if self.numbers else _MOST_OF_IT)


def _sizes(text: str) -> set[Decimal]:
    """Without signs, as "paid 568" is how one says the (568) of a table."""
    numbers = (each for number in find_numbers(text) for each in (number, *number.parts))
    return {abs(value) for number in numbers for value in number.values}


def row_doubts(claim: Claim, match: Match, quote: bool) -> Iterator[str]:
    """Without `quote`, the sentences hold none of the page's own words."""

    def named(*texts: str) -> str:
        return f" (“{'”, “'.join(texts)}”)" if quote and all(texts) else ""

    cells = match.passage.cells
    taken = [cell for cell in cells if claim.share_in(cell.text)]
    asked_for = [cell for cell in taken if cell in match.cells]
    if not taken:
        yield "The answer names a row or a column, and its values were not compared."
    elif match.lacks_year or (match.cells and not asked_for):
        yield (
            f"The value stands in another column{named(taken[0].column)} than the question"
            f" asks for{named(*(cell.column for cell in match.cells)) if match.cells else ''}."
        )
    elif len(match.cells or cells) > len(asked_for or taken):
        yield "The row has several values, and the question does not say which column it means."
    elif any(cell not in match.cells for cell in taken) and match.cells:
        yield "The answer also gives values from columns that were not asked for."
    if taken and (match.label_shared < _HALF or _names_a_sibling(claim.question, match)):
        yield f"The question does not name the value's row{named(match.passage.body)}."


def _names_a_sibling(question: str, match: Match) -> bool:
    """Such as "total current assets", where the row is "Total current liabilities"."""
    if match.passage.sentence:
        return False
    wanted, label = terms(asked(question)), terms(match.passage.body)
    names = " ".join(re.findall(r"\b(?:[A-Z]|\d)\w*", question))  # whose row it is, and when
    other = set(wanted).difference(terms(f"{match.passage.heading} {match.passage.text} {names}"))
    return any(
        shared == same and word in other and printed not in wanted and printed.isalpha()
        for step in (1, -1)
        for shared, word in pairwise(wanted[::step])
        for same, printed in pairwise(label[::step])
    )


def year_doubts(claim: Claim, match: Match) -> Iterator[str]:
    """Prose gives a value's year in its clause, or failing that in its sentence."""
    wanted, stated = set(YEAR.findall(claim.question)), set[str]()
    for sentence in _SENTENCE_END.split(match.passage.body) if claim.numbers else ():
        for clause in filter(claim.share_in, _CLAUSE_END.split(sentence)):
            stated.update(YEAR.findall(clause) or YEAR.findall(sentence))
    if wanted and stated and wanted.isdisjoint(stated):
        yield "The value stands beside another year than the question asks for."


def supports(claim: Claim, matches: Sequence[Match]) -> list[Match]:
    """Those that hold the claim, or else some of it; among equals, in the order given."""
    if whole := [match for match in matches if claim.stands_in(match)]:
        return whole
    shares = {id(match): claim.share_in(match.passage.text) for match in matches}
    return sorted((m for m in matches if shares[id(m)]), key=lambda match: -shares[id(match)])
