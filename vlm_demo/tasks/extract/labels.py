"""How much a printed label means what a field is called, in any language."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz import fuzz

from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.tasks.extract.fields import Field

_UNRELATED = 0.55  # the cosine of two texts that have nothing to do with each other
_LEAST_SPELLING = 60  # of 100


class Likeness:
    """For one document. Without the embedding model it goes by spelling alone."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._vectors: dict[str, np.ndarray] = {}

    def __call__(self, wanted: Field, labels: Sequence[str]) -> float:
        """From 0 to 1, for the label that is most like the field's name or description."""
        names = [name.lower() for name in (wanted.words, wanted.description) if name]
        return max(
            (self._of(name, label) for name in names for label in labels if label), default=0
        )

    def _of(self, name: str, label: str) -> float:
        new = [text for text in {name, label} if text not in self._vectors]
        if (vectors := self._matcher.embed(new)) is not None:
            self._vectors.update(zip(new, vectors, strict=True))
        elif new:
            return fuzz.token_sort_ratio(name, label, score_cutoff=_LEAST_SPELLING) / 100
        cosine = float(self._vectors[name] @ self._vectors[label])
        return max(0, (cosine - _UNRELATED) / (1 - _UNRELATED))
