import zlib
from unittest.mock import Mock

import numpy as np

from vlm_demo.documents.search.intent import Judge
from vlm_demo.documents.search.loader import Loader
from vlm_demo.documents.search.matcher import Matcher
from vlm_demo.documents.search.terms import terms


def matcher_with_vectors():
    """Its embedder knows no synonyms: a text's vector marks its terms."""

    def vectors(texts):
        rows = np.full((len(texts), 512), 1e-6, np.float32)
        for row, text in zip(rows, texts, strict=True):
            row[[zlib.crc32(term.encode()) % 512 for term in terms(text)]] = 1
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    embedder = Mock(vectors=vectors, judge=Judge.of_words())
    return Matcher(Loader("embedder", lambda report: None, lambda folder: embedder))


def finished(steps):
    """What a generator of progress returns."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def ranked(index, question, matcher=None):
    return finished(index.rank(question, matcher or Matcher()))
