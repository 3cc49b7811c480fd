"""Scores of one answer against one label, each from 0 to 1."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from rapidfuzz.distance import LCSseq, Levenshtein

from vlm_demo.core.numbers import Number, find_numbers, parse_number
from vlm_demo.tasks.reason.agreement import same_answer
from vlm_demo.tasks.reason.agreement_terms import gist, read_terms

DEFAULT_METRIC = "match"
_TOLERANCE = 0.05
_PERCENT_SCALES = {("%", ""): Decimal(100), ("", "%"): Decimal("0.01")}
_DATE_OR_TIME = re.compile(
    r"\d(?:st|nd|rd|th)? ?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]\.?m\b|q\d)", re.I
)
_ANLS_THRESHOLD = 0.5
_CHINESE = "[\u4e00-\u9fd5]+"
# Outside Chinese, these are the pieces that jieba cuts.
_WORD = re.compile(rf"{_CHINESE}|[a-zA-Z0-9]+(?:\.\d+)?%?|[+#&._%-]+|\S")
_MOST_WORDS = 60  # or an answer could hold its label by reciting the page
_IN_A_WORD = r"[^\W\u3040-\u9fff]"  # Chinese and Japanese put no spaces between words
_THOUSANDS_COMMA = r"(?<=\d),(?=\d{3}(?!\d))"
_LETTER = r"[(\[]?([A-Za-z])[)\]]?"
_ANNOUNCED = (
    r"(?i:\b(?:answer|option|choice)(?: is)?[:：]?(?: option)?) ?[(\[]?([A-Z])\b"
    r"(?!(?<=[AI]) (?!because|since|as\b)[a-z])"  # not the word, as in "A boat"
)
_LEADING = r"[(\[]?([A-Z])[.:)\]](?: |$)"


def normalise(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".。 ")


def exact(answer: str, label: str) -> float:
    return float(normalise(answer) == normalise(label))


def match(answer: str, label: str, question: str = "") -> float:
    """Whether the answer agrees with the label, and leaves none of a longer label out."""
    if exact(answer, label):
        return 1.0
    if truth := parse_number(label.removesuffix(".")):
        answer = _respelled(re.sub(r"(?<=\d) per ?cent\b", "%", answer), truth)
    wanted = [term for term in gist(read_terms(label)) if term != "and"]
    # A unit or an option's wording may be left out, but "12" is not "12 June" or "12 Main Street".
    is_brief = len(wanted) <= 2 and not _DATE_OR_TIME.search(label)
    is_whole = is_brief or set(wanted) <= {*read_terms(answer), *read_terms(question)}
    return float(is_whole and same_answer(answer, label, question))


def _respelled(answer: str, truth: Number) -> str:
    """With the label in place of a number that can mean it: 1.250 for 1250, or 25% for 0.25."""
    for number in find_numbers(answer):
        scale = _PERCENT_SCALES.get((number.unit, truth.unit), 1)
        can_mean = truth.value in number.values[1:] or (
            scale != 1 and truth.value * scale in number.values
        )
        if can_mean and len({number.unit, truth.unit} - {""}) < 2:
            return answer[: number.span[0]] + truth.written.lstrip("+") + answer[number.span[1] :]
    return answer


def contains(answer: str, label: str) -> float:
    """Whether a short answer holds the label as whole words."""
    text, wanted = _unpadded(answer), _unpadded(label)
    wanted = wanted.rstrip("% ") or wanted
    whole = rf"(?<!{_IN_A_WORD})(?!(?<=\d[.,])\d){re.escape(wanted)}(?!{_IN_A_WORD}|(?<=\d)[.,]\d)"
    return float(bool(wanted and re.search(whole, text)) and len(answer.split()) <= _MOST_WORDS)


def _unpadded(text: str) -> str:
    text = re.sub(_THOUSANDS_COMMA, "", normalise(text))
    return re.sub(r"\d\.\d+", lambda found: found[0].rstrip("0").removesuffix("."), text)


def relaxed(answer: str, label: str) -> float:
    """ChartQA's: a number may be off by 5% of the label, and anything else must match."""
    number, truth = _number(answer), _number(label)
    if number is None or truth is None:
        return exact(answer, label)
    return float(abs(number - truth) / abs(truth) <= _TOLERANCE if truth else number == 0)


def _number(text: str) -> float | None:
    """As ChartQA's own script reads it, so that scores compare with published ones."""
    text = normalise(text)
    try:
        number = float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def anls(answer: str, label: str) -> float:
    """DocVQA's: the share of characters that need no edit, or 0 unless that is over half."""
    distance = Levenshtein.normalized_distance(normalise(answer), normalise(label))
    return 1 - distance if distance < _ANLS_THRESHOLD else 0.0


def bleu(answer: str, label: str) -> float:
    """BLEU-4 over characters with NIST smoothing (NLTK's method 3), as LlamaFactory has it."""
    if not set(answer) & set(label):
        return 0.0
    logarithms, misses = 0.0, 0
    for length in range(1, 5):
        found = _grams(answer, length)
        shared = (found & _grams(label, length)).total()
        misses += not shared
        logarithms += math.log((shared or 0.5**misses) / max(1, found.total()))
    return math.exp(min(0, 1 - len(label) / len(answer)) + logarithms / 4)


def rouge_n(length: int, answer: str, label: str) -> float:
    """F1 over distinct runs of words, as in the rouge-chinese package that LlamaFactory uses."""
    found, wanted = (set(_grams(_words(text), length)) for text in (answer, label))
    return _f1(len(found & wanted), len(found), len(wanted))


def rouge_l(answer: str, label: str) -> float:
    found, wanted = _words(answer), _words(label)
    return _f1(LCSseq.similarity(found, wanted), len(found), len(wanted))


def _f1(shared: int, found: int, wanted: int) -> float:
    return 2 * shared / (found + wanted) if shared else 0.0


def _grams(items: Sequence[str], length: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(items[start:] for start in range(length)), strict=False))


def _words(text: str) -> list[str]:
    words = []
    for piece in _WORD.findall(text):
        if re.match(_CHINESE, piece):
            import rjieba  # loads a dictionary

            words += rjieba.cut(piece)
        else:
            words.append(piece)
    return words


METRICS: dict[str, Callable[[str, str], float]] = {
    "match": match,
    "exact": exact,
    "contains": contains,
    "relaxed": relaxed,
    "anls": anls,
    "bleu-4": bleu,
    "rouge-1": partial(rouge_n, 1),
    "rouge-2": partial(rouge_n, 2),
    "rouge-l": rouge_l,
}


def score(metric: str, answer: str, labels: Sequence[str], question: str = "") -> float:
    """Against whichever label suits the answer best."""
    measure = partial(match, question=question) if metric == "match" else METRICS[metric]
    return max(measure(answer, label) for label in labels)


def as_choice(text: str, row: Mapping[str, Any]) -> str:
    """The letter that `text` picks among an output row's options. Otherwise the text itself."""
    options = row.get("options")
    if not isinstance(options, dict):  # a field may have this name
        return text
    plain = " ".join(re.sub(r"[*`]", "", text).split())
    whole = normalise(plain)
    worded = {letter: normalise(option) for letter, option in options.items()}
    named = [
        letter
        for letter, words in worded.items()
        if len(words) > 1 and re.search(rf"(?<![\w.,-]){re.escape(words)}(?![.,]?\w)", whole)
    ]
    alone = re.fullmatch(rf"{_LETTER}[.。]?", plain)
    leading = re.match(_LEADING, plain)
    readings: tuple[Iterable[str], ...] = (  # the surest first
        [alone[1].upper()] if alone else [],
        [letter for letter, words in worded.items() if words == whole],
        re.findall(_ANNOUNCED, plain)[-1:],
        # An answer that only recites the options picks none.
        re.findall(rf"(?<!\S){_LEADING}", plain) if leading else [],
        [] if re.search(r"\bnot\b|n't\b", whole) else named,
        (letter for letter, option in options.items() if same_answer(text, option)),
    )
    for letters in readings:
        if len(picked := options.keys() & letters) == 1:
            return picked.pop()
    return text
