"""A question in any language as its operations and the values that it names: "sum A B"."""

import math
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from num2words import num2words
from rapidfuzz import fuzz, process

from vlm_demo.core.numbers import DIGITS, parse_number
from vlm_demo.documents.values import YEAR, Value, same_colour

VOCABULARY = tomllib.loads(files(__package__).joinpath("vocabulary.toml").read_text("utf-8"))
Embed = Callable[[Sequence[str]], Any]  # unit vectors, or None with no model
_Span = tuple[int, int]  # of words

_PHRASES = {
    phrase: name
    for name, phrases in (VOCABULARY["operations"] | VOCABULARY["words"]).items()
    for phrase in phrases.split(", ")
} | {phrase: name for name in VOCABULARY["colours"] for phrase in name.split(", ")}
_WORD = re.compile(rf"{DIGITS}(?![a-z])|[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_CHINESE_GAP = re.compile("(?<=[\u3040-\u9fff]) (?=[\u3040-\u9fff])")
_SAME_LABEL, _SAME_WORD = 86, 90  # in percent of the letters
_LIKE_A_LABEL, _LIKE_A_WORD = 0.5, 0.7  # cosines, once what all words share is taken out
_NEAR_COLOUR = 110
_MAX_OPERANDS = 6
_COUNTS = {"second": (1, 2), "third": (2, 3)} | {str(n): (0, n) for n in range(2, 6)}
_COUNTS |= {f"{n}th": (n - 1, n) for n in range(4, 21)}
_PHRASES |= {name: name for name in _COUNTS if name.endswith("th")}
_RANKS = ("largest", "smallest", "first", "last", "middle")
_CHANGES = {"increase", "decrease", "percent increase", "percent decrease"}
_AND = ("and", "und", "y", "et", "и", "和")
_TAKE_A_NUMBER = ("more", "less", "equal", "minus", "ratio", "product", "subtract")


class Mention(NamedTuple):
    """A word of the vocabulary, a "number" in the text, or a "label" with the values it names."""

    name: str
    values: tuple[Value, ...] = ()
    places: tuple[int, int] = (0, 1)  # of a rank: "second largest" is (1, 2)


class Outline(NamedTuple):
    words: list[str]
    operands: dict[str, tuple[str, list[Value]]]  # by letter: how they were picked, and the values


def mentions(text: str, values: Sequence[Value], embed: Embed) -> list[Mention]:
    """In their order. Spelling comes before meaning, and a longer phrase before a shorter."""
    words = _WORD.findall(text)
    spans = {
        (start, end): _CHINESE_GAP.sub("", " ".join(words[start:end]))
        for start in range(len(words))
        for end in range(start + 1, min(start + 10, len(words)) + 1)
    }
    names = list(dict.fromkeys(name for value in values for name in value.names))
    known = [Mention("label", tuple(v for v in values if name in v.names)) for name in names]
    known += map(Mention, _PHRASES.values())
    spellings = [*map(_squeezed, [*names, *_PHRASES])]
    parts = [(m, _WORD.findall(name.casefold())) for m, name in zip(known, names, strict=False)]
    found: list[tuple[float, _Span, Mention]] = []
    partial = found.copy()
    for span, phrase in spans.items():
        spelling, score, index = process.extractOne(_squeezed(phrase), spellings, scorer=fuzz.ratio)
        least = _SAME_LABEL if index < len(names) else _SAME_WORD
        if score >= least and _digits(spelling) == _digits(phrase):
            found.append((1 + len(spelling) * (score / 100) ** 4, span, known[index]))
        elif span[1] == span[0] + 1 and (number := parse_number(phrase)):
            found.append((1, span, Mention("number", (Value("", "", number.value, phrase),))))
        elif (
            len(phrase) > 3
            and len(holders := [m for m, has in parts if phrase.casefold() in has]) == 1
        ):
            partial.append((0.6, span, holders[0]))  # "soup" for "Tomato soup"
    if has_operation([mention for *_, mention in found]):
        found += partial  # too loose for a look-up, which the model does well alone
    if sum(mention.name == "english" for *_, mention in found) < 2:  # else spelling is surer
        found += [(score, span, known[n]) for score, span, n in _by_meaning(spans, names, embed)]
    taken: dict[int, Mention] = {}
    for _, (start, end), mention in sorted(found, key=lambda each: -each[0]):
        if taken.keys().isdisjoint(range(start, end)):
            taken |= dict.fromkeys(range(start, end), Mention("none")) | {start: mention}
    said = [m for _, m in sorted(taken.items()) if m.name not in ("none", "english")]
    said += [Mention("other")] * (has_operation(said) and _lists_a_stranger(text, taken))
    return [_coloured(mention, values) for mention in said]


def _lists_a_stranger(text: str, taken: dict[int, Mention]) -> bool:
    """Whether a name or year that the picture lacks is listed with its labels."""
    places = count()

    def kind(word: re.Match[str]) -> str:
        name = taken.get(next(places), Mention("")).name
        is_year = name == "number" and YEAR.fullmatch(word[0])
        is_stranger = is_year or (not name and word[0].istitle())
        return "&" if word[0] in _AND else "L" if name == "label" else "?" if is_stranger else "."

    kinds = re.sub(r"\s", "", _WORD.sub(kind, text.replace("?", "")))
    return bool(re.search(r"L[,&]+\?|\?,?&L|..\?,L", kinds))  # but not "In 2020, May…"


def _by_meaning(
    spans: dict[_Span, str], names: list[str], embed: Embed
) -> Iterator[tuple[float, _Span, int]]:
    """Short phrases with the nearest of the names and then the vocabulary, by its place."""
    short = {span: p for span, p in spans.items() if span[1] - span[0] <= 2 and not _digits(p)}
    if short and (vectors := embed([*short.values(), *names])) is not None:
        vectors = np.vstack([vectors, _vectors(embed)]) - _vectors(embed).mean(axis=0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        for span, row in zip(short, vectors[: len(short)] @ vectors[len(short) :].T, strict=True):
            is_label = (best := row.argmax()) < len(names) and not _digits(names[best])
            if row[best] >= (_LIKE_A_LABEL if is_label else _LIKE_A_WORD):
                yield (is_label + row[best]) / 2, span, best


def has_operation(said: Sequence[Mention]) -> bool:
    return any(mention.name in VOCABULARY["operations"] for mention in said)


def outline(said: Sequence[Mention], values: Sequence[Value]) -> Outline | None:
    """None if the question has a condition that no formula can hold, or lacks a value."""
    said = _tidied(said, values)
    names = [mention.name for mention in said]
    groups = [m for m in said if m.name == "label" and len(m.values) > 1]
    series = [m for m in groups if len({value.label for value in m.values}) > 1]
    kinds = [kind for kind in (series, [m for m in groups if m not in series]) if kind]
    heads = [m for m in said if m.name in (*_RANKS, "label", "all") and m not in groups]
    if "difference" in names and [m.name in _RANKS for m in heads] == [True] and series == groups:
        values = _gaps([value for mention in series for value in mention.values] or values)
        said, kinds = [m for m in said if m.name != "difference"], []
    elif kinds and not heads:
        heads = kinds.pop(max(range(len(kinds)), key=lambda index: len(kinds[index])))
    if {"other", "explain"} & {*names} or any(len(k) not in (1, len(heads)) for k in kinds):
        return None
    words: list[str] = []
    operands: dict[str, tuple[str, list[Value]]] = {}
    for mention in said:
        if mention in heads or mention.name == "number":
            scope = list(mention.values) or [v for v in values if _squeezed(v.label) != "total"]
            for kind in kinds if mention in heads else ():  # "in 2019" holds for all, or one each
                scope = [v for v in scope if v in kind[heads.index(mention) % len(kind)].values]
            letter = chr(ord("A") + len(operands))
            operands[letter] = _picked(mention, scope)
            is_count = words == ["how much"] and len(operands[letter][1]) > 1
            words = [*(["count"] if is_count else words), letter]
        elif mention.name != "label" and mention.name not in words[-1:]:
            words.append(mention.name)
    is_whole = 0 < len(operands) <= _MAX_OPERANDS and all(each for _, each in operands.values())
    return Outline(words, operands) if is_whole else None


def _tidied(said: Sequence[Mention], values: Sequence[Value]) -> list[Mention]:
    """Joins "two smallest" and "2010 to 2015"."""
    kept: list[Mention] = []
    names = {mention.name for mention in said}
    for mention in [*said, *[Mention("all")] * ("median" in names and "all" not in names)]:
        last = kept[-1] if kept else Mention("")
        word, before = (m.values[0].text if m.name == "number" else m.name for m in (mention, last))
        if mention.name in _RANKS and before in _COUNTS:
            kept[-1] = mention._replace(places=_COUNTS[before])
        elif last.name in _RANKS and word.isdecimal() and word in _COUNTS:
            kept[-1] = last._replace(places=_COUNTS[word])
        elif word == "label" and before == "to" and names & {"sum", "average", "median"}:
            ends = [values.index(value) for value in kept[-2].values + mention.values]
            kept[-2:] = [Mention("all", tuple(values[min(ends) : max(ends) + 1]))]
        elif word != "all" and (word != "to" or before == "label") and mention not in kept[-1:]:
            kept += [mention] * (word != "label" or mention not in kept)
        elif word == "all" and before not in ("all", "label", *_RANKS):
            kept.append(mention)
    return _without_filler(kept, names)


def _without_filler(kept: list[Mention], names: set[str]) -> list[Mention]:
    order = [m.name for m in kept]
    if order[-3:] == ["label", "against", "label"] and names & _CHANGES:
        kept[-3:] = kept[:-4:-1]  # a change starts from what it is compared with
    kept = [m for m in kept if m.name not in (*_COUNTS, "to", "against")]
    around = ["", *(mention.name for mention in kept), ""]
    tidy = []
    for before, mention, after in zip(around, kept, around[2:], strict=False):
        if mention.name == "number" and before not in _TAKE_A_NUMBER and "subtract" not in names:
            text = mention.values[0].text  # a year only sets the scene; another is a condition
            tidy += [] if YEAR.fullmatch(text) or text in _COUNTS else [Mention("other")]
        elif mention != Mention("all") or after not in ("all", "label", *_RANKS):
            tidy.append(mention)
    return tidy


def _gaps(values: Sequence[Value]) -> list[Value]:
    """Between the two values of each label."""
    gaps = []
    for label in dict.fromkeys(value.label for value in values):
        match sorted(v.number for v in values if v.label == label and v.number is not None):
            case [low, high] if sum(value.label == label for value in values) == 2:
                gaps.append(Value(label, "", high - low, f"{high} − {low} = {high - low}"))
            case _:
                return []
    return gaps


def _picked(mention: Mention, scope: list[Value]) -> tuple[str, list[Value]]:
    if mention.name not in _RANKS:
        return f"all {len(scope)}" * (mention.name == "all"), scope
    if any(value.number is None for value in scope):
        return "", []  # any rank may turn on the one that could not be read
    if len({value.label for value in scope}) == 1:  # name each by what tells it from the rest
        scope = [replace(value, label=value.series, series="") for value in scope]
    elif len({value.series for value in scope}) == 1:
        scope = [replace(value, series="") for value in scope]
    if mention.name in ("largest", "smallest"):
        scope = sorted(scope, key=lambda value: value.number or 0)
    middle = (len(scope) - 1) // 2, len(scope) // 2 + 1
    start, stop = middle if mention.name == "middle" else mention.places
    ordinal = f"{num2words(stop, to='ordinal')} " if mention.places[0] else ""
    ordered = scope[::-1] if mention.name in ("largest", "last") else scope
    return f"{ordinal}{mention.name} of {len(scope)}", ordered[start:stop]


def _squeezed(text: str) -> str:
    return "".join(_WORD.findall(text.casefold()))


def _coloured(mention: Mention, values: Sequence[Value]) -> Mention:
    """A colour names the values that are drawn in the nearest one."""
    if not (colour := VOCABULARY["colours"].get(mention.name)):
        return mention
    drawn = [value.colour for value in values if value.colour]
    nearest = min(drawn, key=lambda each: math.dist(each, colour), default=None)
    if nearest is None or math.dist(nearest, colour) > _NEAR_COLOUR:
        return Mention("other")
    return Mention("label", tuple(value for value in values if same_colour(value.colour, nearest)))


def _digits(text: str) -> list[str]:
    return re.findall(r"\d", text)


@lru_cache(maxsize=1)
def _vectors(embed: Embed) -> Any:
    return embed(list(_PHRASES))
