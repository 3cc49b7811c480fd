"""How much a printed label means what a field is called, in any language."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz import fuzz

from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.tasks.extract.fields import Field

ALIKE = 0.7  # the likeness of two names for one thing
_UNRELATED = 0.55  # the cosine of two texts that have nothing to do with each other
_LEAST_SPELLING = 60  # of 100


class Likeness:
    """For one document. Without the embedding model it goes by spelling alone."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._vectors: dict[str, np.ndarray] = {}

    def __call__(self, wanted: Field, labels: Sequence[str]) -> float:
        """From 0 to 1, for the label that is most like the field's name or description."""
        names, labels = _names(wanted), list(filter(None, labels))
        new = [text for text in {*names, *labels} if text not in self._vectors]
        if (vectors := self._matcher.embed(new)) is not None:
            self._vectors.update(zip(new, vectors, strict=True))
        elif new:
            return spelling(wanted, labels)
        cosines = (self._vectors[name] @ self._vectors[each] for name in names for each in labels)
        return max(0, (float(max(cosines, default=0)) - _UNRELATED) / (1 - _UNRELATED))

    def means_money(self, wanted: Field) -> bool:
        """JSON Schema has no type for money, so a number's name must tell."""
        is_likelier = self(wanted, ["amount of money", "price"]) >= self(
            wanted, ["count", "quantity"]
        )
        return wanted.type == "money" or is_likelier


def spelling(wanted: Field, labels: Sequence[str]) -> float:
    pairs = ((name, label) for name in _names(wanted) for label in labels)
    scores = (fuzz.token_sort_ratio(*pair, score_cutoff=_LEAST_SPELLING) for pair in pairs)
    return max(scores, default=0) / 100


def _names(wanted: Field) -> list[str]:
    return [name.lower() for name in (wanted.words, wanted.description) if name]
