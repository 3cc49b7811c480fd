"""An extractive reader: it points at the words of a passage that answer a question."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlm_demo.core.errors import UnusableModelError
from vlm_demo.documents.search.encoder import Encoder
from vlm_demo.documents.search.terms import language_of

_MOST_TOKENS, _LONGEST_ANSWER = 320, 24


class Reading(NamedTuple):
    text: str
    lead: float  # in logits over "there is no answer here"


def is_english(text: str) -> bool:
    letters = list(filter(str.isalpha, text))
    return language_of(text) == "english" and sum(map(str.isascii, letters)) > 0.9 * len(letters)


class Reader:
    """Thread-safe. It knows only English."""

    def __init__(self, folder: Path) -> None:
        self._encoder = Encoder(folder, _MOST_TOKENS)
        if "qa_outputs.weight" not in self._encoder.names:
            raise UnusableModelError(f"{folder} is not an extractive reader; name another.")

    def read(self, question: str, text: str) -> Reading:
        tokens = self._encoder.tokenize(question, text)
        starts, ends = self._encoder.linear("qa_outputs", self._encoder.states(tokens)).T
        own = [index for index, part in enumerate(tokens.sequence_ids) if part == 1]
        if not own:
            return Reading("", -np.inf)
        length = np.subtract.outer(own, own).T  # first token × last token
        spans = np.add.outer(starts[own], ends[own])
        spans[(length < 0) | (length >= _LONGEST_ANSWER)] = -np.inf
        first, last = np.unravel_index(spans.argmax(), spans.shape)
        words = text[tokens.offsets[own[first]][0] : tokens.offsets[own[last]][1]]
        return Reading(words.strip(), float(spans.max() - starts[0] - ends[0]))
