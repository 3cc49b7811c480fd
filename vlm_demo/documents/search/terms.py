"""Text as the terms that a search compares."""

import re
import unicodedata
from collections import Counter
from functools import cache
from itertools import pairwise

import Stemmer

# Scripts that put no spaces between words, or that join particles to them.
UNSPACED = "\u0e00-\u0e7f\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_TERM = re.compile(rf"([{UNSPACED}]+)|(\d+|[^\W\d_{UNSPACED}]+)")
_BREAK_INSIDE_A_WORD = re.compile(
    rf"(?<=[a-z])[-\xad]\n(?=[a-z])|\xad|(?<=[{UNSPACED}])\s+(?=[{UNSPACED}])"
)
_RAISED_AFTER_A_DIGIT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹₀-₉])")
_ACCENT = re.compile("(?!(?<=и)\u0306)[\u0300-\u036f]")  # й is a letter of its own
_PLAIN_LETTERS = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "´": "", "¨": "", "˜": ""}
)
_FUNCTION_WORDS = """
    a about according all also am an and any are as at be been being both but by can could did do
    does each for from give had has have he her here him his how i if in into is it its just many
    me much my of on or our please s she should show so some such t tell than that the their them
    then there these they this those to was we were what when where which while who whom whose why
    will with would you your
"""
STOP_WORDS = frozenset(_FUNCTION_WORDS.split())
_LANGUAGES = "german spanish french portuguese italian russian dutch swedish norwegian turkish"
_SCRIPTS = {"russian": re.compile("[\u0400-\u04ff]"), "chinese": re.compile(f"[{UNSPACED}]")}
ROMAN = r"(?=[ivxl])(?:xl|l?x{0,3})(?:ix|iv|v?i{0,3})"
_LONGEST_QUESTION = 2000  # characters; half from each end of a longer text
_ROMAN_VALUES = {"i": 1, "v": 5, "x": 10, "l": 50}


def fold(text: str) -> str:
    """Lower case, without accents, ligatures or full-width forms."""
    text = _RAISED_AFTER_A_DIGIT.sub(" ", text)  # or a footnote would join its number
    decomposed = unicodedata.normalize("NFKD", text.casefold().translate(_PLAIN_LETTERS))
    return unicodedata.normalize("NFC", _ACCENT.sub("", decomposed)).lower()


def words(text: str) -> list[str]:
    """Folded, in order; in Chinese or Japanese, each character and each pair."""
    found: list[str] = []
    for unspaced, word in _TERM.findall(_BREAK_INSIDE_A_WORD.sub("", fold(text))):
        found += [*unspaced, *map("".join, pairwise(unspaced))] if unspaced else [word]
    return found


def terms(text: str, language: str = "english") -> list[str]:
    """The stems of the words that carry meaning, and the numbers."""
    language = language if language in _function_words() else "english"
    left_out = _function_words()[language]
    found = [word for word in words(text) if word not in left_out]
    # Each stemmer leaves the other's script alone. One cannot be shared by threads.
    for each in ("english" if language == "russian" else language, "russian"):
        found = Stemmer.Stemmer(each, 0).stemWords(found)
    return found


def language_of(text: str, default: str = "english") -> str:
    """By its function words and its script. Han counts as "chinese"."""
    counts = Counter(word for word in words(text) if len(word) > 1)
    votes = {name: sum(counts[word] for word in each) for name, each in _function_words().items()}
    for name, letter in _SCRIPTS.items():
        votes[name] = sum(count for word, count in counts.items() if letter.match(word))
    return max(votes, key=lambda name: (votes[name], name == default))


@cache
def _function_words() -> dict[str, frozenset[str]]:
    from bm25s import stopwords

    lists = {name: getattr(stopwords, f"STOPWORDS_{name.upper()}") for name in _LANGUAGES.split()}
    folded = {name: frozenset(map(fold, listed)) for name, listed in lists.items()}
    return {"english": STOP_WORDS, **folded}


def shortened(question: str) -> str:
    half = _LONGEST_QUESTION // 2
    return f"{question[:half]}\n{question[-half:]}" if len(question) > 2 * half else question


def asked(question: str) -> str:
    """Up to its last question mark. What follows that is mostly about the form of the answer."""
    question = shortened(question)
    return (question[: max(map(question.rfind, "?？؟")) + 1] or question).strip()


def with_pairs(words: list[str]) -> list[str]:
    """Neighbours count once more as a pair, so that a phrase beats its scattered words."""
    return [*words, *map(" ".join, pairwise(words))]


def value_of(number: str) -> int:
    """Of digits, or of a Roman numeral in lower case."""
    if number.isdecimal():
        return int(number)
    values = [_ROMAN_VALUES[letter] for letter in number]
    return sum(-v if v < after else v for v, after in zip(values, [*values[1:], 0], strict=True))
