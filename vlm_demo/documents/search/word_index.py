"""BM25 over a document's pages, and over the passages into which they are cut."""

import logging
import math
import re
from collections.abc import Mapping, Sequence

import bm25s
import numpy as np
from rapidfuzz import fuzz, process

from vlm_demo.documents.search.terms import UNSPACED, asked, language_of, terms, with_pairs

_PASSAGE_LETTERS = 700  # an ideograph counts as three
_SAMPLE_LETTERS = 30_000  # that tell the language
_FILLER = re.compile(r"(?:[._·…\ufffd-] ?){4,}")  # as in a list of contents
_SENTENCE_END = re.compile(r"(?<=\. )|(?<=。)")
_PAIR_WEIGHT = 0.3
_PAGE_WEIGHT = 2 / 3  # a passage's page holds its heading, and its table's
_SHORTEST_TYPO, _LEAST_ALIKE = 5, 83  # letters; percent

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG


class WordIndex:
    def __init__(self, texts: Mapping[int, str]) -> None:
        share = _SAMPLE_LETTERS // max(1, len(texts)) + 100
        self.language = language_of(" ".join(text[:share] for text in texts.values()))
        cut = [_passages(text) for text in texts.values()]
        self.passages = [passage for each in cut for passage in each]
        self._place = np.repeat(np.arange(len(cut)), list(map(len, cut)))  # of each one's page
        self.pages = np.array(list(texts), int)[self._place]
        self._vocabulary: dict[str, int] = {}
        passages = [[self._enter(passage) for passage in each] for each in cut]
        self._by_passage = self._index([ids for each in passages for ids in each])
        self._by_page = self._index([[n for ids in each for n in ids] for each in passages])
        self._spellings = [term for term in self._vocabulary if term.isalpha()]

    @property
    def has_text(self) -> bool:
        return bool(self._vocabulary)

    def known_share(self, question: str) -> float:
        """How many of the question's words the document has. Numbers belong to no language."""
        wanted = [term for term in self._terms(asked(question)) if not term.isdigit()]
        return sum(term in self._vocabulary for term in wanted) / len(wanted) if wanted else 1.0

    def scores(self, question: str) -> np.ndarray:
        """For each passage, from 0 to 1; 0 if its page has none of the words."""
        wanted = dict.fromkeys(with_pairs(self._terms(question)))
        if not (known := [term for term in wanted if term in self._vocabulary]):
            return np.zeros(len(self.passages))
        by_page = _scores(self._by_page, known)[self._place]
        return _PAGE_WEIGHT * by_page + (1 - _PAGE_WEIGHT) * _scores(self._by_passage, known)

    def _terms(self, question: str) -> list[str]:
        """As the document spells them, past a slip of the keys or of OCR."""
        found = terms(question, self.language)
        for n, term in enumerate(found):
            if term not in self._vocabulary and len(term) >= _SHORTEST_TYPO and term.isalpha():
                alike = process.extractOne(
                    term, self._spellings, scorer=fuzz.ratio, score_cutoff=_LEAST_ALIKE
                )
                found[n] = alike[0] if alike else term
        return found

    def _enter(self, text: str) -> list[int]:
        vocabulary, found = self._vocabulary, with_pairs(terms(text, self.language))
        return [vocabulary.setdefault(term, len(vocabulary)) for term in found]

    def _index(self, corpus: list[list[int]]) -> bm25s.BM25:
        index = bm25s.BM25()
        if self._vocabulary:
            index.index((corpus, self._vocabulary), create_empty_token=False, show_progress=False)
        return index


def _scores(index: bm25s.BM25, known: Sequence[str]) -> np.ndarray:
    scores = index.get_scores([term for term in known if " " not in term])
    if pairs := [term for term in known if " " in term]:
        scores = scores + _PAIR_WEIGHT * index.get_scores(pairs)
    return scores / scores.max()


def _passages(text: str) -> list[str]:
    """Of about equal length, and of whole lines unless one is longer than a passage."""
    lines: list[str] = []
    for line in (" ".join(_FILLER.sub(" ", each).split()) for each in text.splitlines()):
        lines += filter(
            None, _SENTENCE_END.split(line) if _size(line) > _PASSAGE_LETTERS else [line]
        )
    sizes = list(map(_size, lines))
    total, before = sum(sizes), 0
    groups: dict[int, list[str]] = {}
    for line, size in zip(lines, sizes, strict=True):
        place = (before + size / 2) * math.ceil(total / _PASSAGE_LETTERS) / total
        groups.setdefault(int(place), []).append(line)
        before += size
    return ["\n".join(group) for group in groups.values()]


def _size(text: str) -> int:
    return len(text) + 2 * len(re.findall(f"[{UNSPACED}]", text))
