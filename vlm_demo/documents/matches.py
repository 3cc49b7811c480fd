"""Which passages of a few pages bear on a question, and which columns of a row it asks for."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from vlm_demo.documents.grids import YEAR, Cell
from vlm_demo.documents.passages import Passage
from vlm_demo.documents.reader import Reader, is_english
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.documents.search.terms import asked, language_of, terms, with_pairs

_CANDIDATES, _REREAD = 12, 6
_PAIR_WEIGHT = 0.3
_SPARE_YEAR = 10  # words; a header with a year that was not asked for fits worst
_EVERYWHERE = 0.25  # of the pages
_FEW_WORDS_SHARED = 0.3  # of the question's; it may be in another language
_MOST_TO_EMBED = 120
# In the reranker's logits:
_WORDS_WEIGHT, _LABEL_WEIGHT, _PAGE_WEIGHT, _OTHER_YEAR = 16.0, 12.0, 0.5, 3.0
_READER_WEIGHT, _SUREST_LEAD = 0.5, 6.0
_SUREST = 0.97  # past this, either way, the reranker's differences mean little
_ASIDE = re.compile(r"\(.*?\)|\[.*?\]")  # a unit, a footnote or a citation


@dataclass(frozen=True)
class Match:
    page: int
    passage: Passage
    cells: tuple[Cell, ...]  # of a row: those under the columns that the question names, if any
    shared: float  # the share of the question's words that it holds; rare ones count for more
    label_shared: float  # of a row: the share of its label's words that the question holds
    lacks_year: bool  # its columns are years, and the question asks for another
    relevance: float = 0.0  # from 0 to 1, by the matcher
    score: float = 0.0
    opinion: str | None = None  # the reader's answer from it: empty for none, None if not asked

    @property
    def text(self) -> str:
        """A row without the columns that were not asked for."""
        return replace(self.passage, cells=self.cells or self.passage.cells).text

    @property
    def is_asked_for(self) -> bool:
        """The question names both its row and its column."""
        return bool(self.cells) and self.label_shared > 0.5 and not self.lacks_year

    @property
    def as_a_cell(self) -> float:
        """How exactly the question names one value. A reranker underrates rows beside prose."""
        is_settled = self.cells or len(self.passage.cells) == 1
        return self.label_shared**2 * self.shared**0.5 * (1 if is_settled else 0.5)

    @property
    def titled(self) -> str:
        return f"{self.passage.heading}\n{self.passage.sentence or self.text}".strip()


def find_matches(
    question: str, pages: Mapping[int, Sequence[Passage]], matcher: Matcher, context: str = ""
) -> list[Match]:
    """All the passages, the best first. `context` is the question that a follow-up leans on."""
    question, context = asked(question), asked(context)
    both = f"{context} {question}".strip()
    matches = _by_words(question, context, pages)
    places = {page: place for place, page in enumerate(pages)}

    def prior(match: Match) -> float:
        words = _WORDS_WEIGHT * match.shared + _LABEL_WEIGHT * match.as_a_cell
        return words - _PAGE_WEIGHT * places[match.page] - _OTHER_YEAR * match.lacks_year

    matches.sort(key=lambda match: -prior(match))
    if len(matches) > _CANDIDATES and max(m.shared for m in matches) < _FEW_WORDS_SHARED:
        near = matches[:_MOST_TO_EMBED]
        if (vectors := matcher.embed([both, *(match.text for match in near)])) is not None:
            matches[: len(near)] = [near[n] for n in (vectors[1:] @ -vectors[0]).argsort()]
    best = matches[:_CANDIDATES]
    scores = matcher.scores(both, [match.titled for match in best]) if best else []
    best = [
        replace(match, relevance=relevance, score=prior(match) + _logit(relevance))
        for match, relevance in zip(best, scores, strict=True)
    ]
    rest = [replace(match, score=prior(match) + _logit(0)) for match in matches[_CANDIDATES:]]
    return [*sorted(best, key=lambda match: -match.score), *rest]


def without_subject(question: str, texts: Sequence[str]) -> str:
    """Without the name of what the whole document is about, which may also label some row.

    `texts` are all its pages. Such a name is on the first, and on many others.
    """

    def kept(name: re.Match[str]) -> str:
        if name[0].islower() or name[0].isdecimal() or not name.start():
            return name[0]
        pattern = re.compile(rf"\b{name[0]}\b", re.IGNORECASE)
        has_it = (bool(pattern.search(text)) for text in texts)
        return "" if next(has_it, False) and sum(has_it) > _EVERYWHERE * len(texts) else name[0]

    return re.sub(r"\w{2,}", kept, asked(question))


def reread(question: str, matches: Sequence[Match], reader: Reader) -> list[Match]:
    """Prose that holds an answer goes ahead of prose that only has the question's words."""
    question, best = asked(question), list(matches[:_REREAD])
    for index, match in enumerate(best):
        if match.passage.kind == "text" and is_english(match.text):
            text, lead = reader.read(question, match.text)
            score = match.score + _READER_WEIGHT * min(max(lead, -_SUREST_LEAD), _SUREST_LEAD)
            best[index] = replace(match, score=score, opinion=text if lead > 0 else "")
    return [*sorted(best, key=lambda match: -match.score), *matches[_REREAD:]]


def _logit(share: float) -> float:
    share = min(max(share, 1 - _SUREST), _SUREST)
    return math.log(share / (1 - share))


def _by_words(question: str, context: str, pages: Mapping[int, Sequence[Passage]]) -> list[Match]:
    placed = [(page, passage) for page, passages in pages.items() for passage in passages]
    language = language_of(" ".join([question, *(passage.body for _, passage in placed)]))
    own = [
        set(with_pairs(terms(passage.sentence or passage.text, language))) for _, passage in placed
    ]
    headings = [set(terms(passage.heading, language)) for _, passage in placed]
    counts = Counter(term for held in (*own, *set(map(frozenset, headings))) for term in held)
    new, old = (
        set(with_pairs([_as_printed(term, counts) for term in terms(text, language)]))
        for text in (question, context)
    )
    years = set(YEAR.findall(question) or YEAR.findall(context))
    wanted = new | {term for term in old if term in years or not YEAR.fullmatch(term)}
    # A word that is on none of the pages says nothing about which passage is best.
    weights = {t: math.log(2 + len(placed) / counts[t]) if counts[t] else 1.0 for t in wanted}
    weights |= {t: _PAIR_WEIGHT * weights[t] * bool(counts[t]) for t in wanted if " " in t}
    matches = []
    for (page, passage), held, heading in zip(placed, own, headings, strict=True):
        cells = _named(passage.cells, new, language) or _named(passage.cells, old, language)
        found = sum(w if t in held else w / 2 * (t in heading) for t, w in weights.items())
        label = set(terms(_ASIDE.sub("", passage.body), language) if passage.cells else ())
        label_shared = len(wanted & label) / max(1, len(label))
        if passage.sentence:  # whose other words are no part of a label
            label_shared = min(1, len(wanted & label) / 2)
        printed = set(YEAR.findall(" ".join(cell.column for cell in passage.cells)))
        lacks_year = bool(years and printed and not years & (printed | held))
        shared = found / max(1.0, sum(weights.values()))
        matches.append(Match(page, passage, cells, shared, label_shared, lacks_year))
    return matches


def _as_printed(term: str, printed: Mapping[str, int]) -> str:
    """A misspelt word becomes the one that the pages have."""
    if term in printed or len(term) < 5 or not term.isalpha():
        return term
    alike = [other for other in printed if other[0] == term[0] and other.isalpha()]
    return next(iter(get_close_matches(term, alike, 1, 0.85)), term)


def _named(cells: Sequence[Cell], wanted: set[str], language: str) -> tuple[Cell, ...]:
    """Asked for 2015, "2015" is meant and not "Change from 2014 to 2015"."""
    names = [set(terms(cell.column, language)) for cell in cells]
    common = set.intersection(*names) if names else set()
    spares = [name - common - wanted for name in names]
    fits = [
        ((name - common) & wanted, len(spare) + _SPARE_YEAR * any(map(YEAR.fullmatch, spare)))
        for name, spare in zip(names, spares, strict=True)
    ]
    return tuple(
        cell
        for cell, (held, spare) in zip(cells, fits, strict=True)
        if held and not (spare and any(held < h or (held == h and s < spare) for h, s in fits))
    )
