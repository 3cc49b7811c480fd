"""Whether free-text answers say the same thing. When in doubt, they do not."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from vlm_demo.core.numbers import FALLING, RISING, direction, find_numbers, parse_number
from vlm_demo.tasks.reason.agreement_terms import (
    VERBS,
    Term,
    gist,
    is_value,
    read_terms,
    units_in,
    words,
)
from vlm_demo.tasks.reason.answers import (
    SCENE,
    FoundAnswer,
    find_answer,
    short_answer,
    verdict,
)

_ASIDE = re.compile(
    r",? (?:because|since|as shown)\b|, (?:with|at|which|as)\b| with \d|(?<!\bis)(?<!\bwas) \("
    r"| (?:sitting|standing|lying) (?:on|in|at|by|near)\b"
)
_SOURCE = re.compile(
    r"\A(?:according to|based on|looking at|judging by|as (?:shown|seen) in|from the|in th(?:e|is))"
    r" [^,\d]{1,60}, |,? (?:according to|based on) the [^,\d]{1,40}\Z",
    re.I,
)
_OPTION = re.compile(r"(?:[Oo]ption )?\(?([A-H])(?:[.):] +(\S.*)|\)?)")
_NEGATIONS = words("not no never neither nor none cannot except without")
# These change what a number or name next to them claims.
_QUALIFIERS = words(
    "than or between over under above below before after almost nearly twice half times < > ≤ ≥"
)
_HIGH = words("most more highest higher largest larger biggest bigger greatest greater best top")
_LOW = words("least less lowest lower smallest smaller fewest fewer worst bottom")
_RUNNERS_UP = words("second third next")
_NUMBERED = r"\b(?:version|release|section|chapter|clause|article|paragraph|figure|table|exercise)"
_ASKS_FOR_NUMBERING = re.compile(
    rf"\b(?:which|what)(?: is the)?(?: (?!is |in |the )\w+){{0,2}} {_NUMBERED}\b", re.I
)
_GIVES_NUMBERING = re.compile(rf"{_NUMBERED} \d+\.\d", re.I)
_SIGNED_QUESTION = words("change increase rise grow growth gain subtract minus")


def same_answer(a: str, b: str, question: str = "") -> bool:
    asked = read_terms(question)
    first, second = find_answer(a, asked), find_answer(b, asked)
    ours, theirs = _claim(first), _claim(second)
    if _numbered_otherwise(ours, theirs, question):
        return False
    return _same_claim(ours, theirs, asked) and not _part_ways(first, second)


def tally(answers: Iterable[str], question: str = "") -> list[tuple[str, int]]:
    """Each distinct answer, in its shortest wording, with its votes; ties keep their order."""
    groups: list[list[str]] = []
    for answer in filter(read_terms, map(short_answer, answers)):
        for group in groups:
            if all(same_answer(member, answer, question) for member in group):
                group.append(answer)
                break
        else:
            groups.append([answer])
    return sorted(((min(group, key=len), len(group)) for group in groups), key=lambda row: -row[1])


def _claim(answer: FoundAnswer) -> str:
    """The answer without the words that only say where it was seen."""
    return SCENE.sub("it is ", _SOURCE.sub("", " and ".join(answer.readings)))


def _numbered_otherwise(a: str, b: str, question: str) -> bool:
    """3.10 is 3.1 as an amount, but not as a version or a section."""
    if not (_ASKS_FOR_NUMBERING.search(question) or _GIVES_NUMBERING.search(f"{a}\n{b}")):
        return False
    ours, theirs = ({n.digits for n in find_numbers(text) if "." in n.digits} for text in (a, b))
    return bool(ours - theirs and theirs - ours)


def _same_claim(a: str, b: str, asked: list[Term]) -> bool:
    first, second = read_terms(a), read_terms(b)
    if not first or not second or _units_differ(a, b):
        return False
    ours, theirs = _changes(a, asked), _changes(b, asked)
    if any(-change in theirs - ours for change in ours - theirs):
        return False
    if first == second or _names_option(a, b) or _names_option(b, a):
        return True
    if verdict(a) or verdict(b):
        return verdict(a) == verdict(b) and _same_grounds(verdict(a), first[1:], second[1:], asked)
    if _NEGATIONS.intersection(first) != _NEGATIONS.intersection(second):
        return False
    # "It fell by 15" states -15 too.
    wanted = [(a, second), (a, _as_fall(second, ours)), (b, first), (b, _as_fall(first, theirs))]
    return _same_news(first, second, asked) or any(_states(*pair, asked) for pair in wanted)


def _as_fall(brief: list[Term], changes: set[Decimal]) -> list[Term]:
    return [-change for change in changes if change < 0 and brief == [change]]


def _names_option(full: str, brief: str) -> bool:
    """Whether `brief` is the letter or the wording of an option such as "B) 42"."""
    option, letter = _OPTION.fullmatch(full), _OPTION.fullmatch(brief)
    if option and letter:
        return option[1] == letter[1] and not letter[2]
    return bool(option and option[2] and read_terms(option[2]) == read_terms(brief))


def _same_grounds(said: str, first: list[Term], second: list[Term], asked: list[Term]) -> bool:
    """What follows a "no" is often the real answer, so neither may offer another."""
    known = set() if "or" in asked else set(asked)
    a, b = (set(gist(terms)) - known - _NEGATIONS for terms in (first, second))
    return a <= b or b <= a or (said == "yes" and not _clash(gist(first), gist(second)))


def _part_ways(first: FoundAnswer, second: FoundAnswer) -> bool:
    """Whether the rest of two replies conflicts, in case the real answers lie there."""
    a, b = ({tuple(gist(read_terms(r))) for r in answer.remarks} for answer in (first, second))
    if a and b and all(SCENE.match(answer.readings[0]) for answer in (first, second)):
        return a != b
    return any(_clash(ours, theirs) for ours in a - b for theirs in b - a)


def _clash(first: Sequence[Term], second: Sequence[Term]) -> bool:
    """Whether two statements are the same but for one name or number."""
    if len(first) != len(second):
        return False
    return sum(a != b for a, b in zip(first, second, strict=True)) == 1


def _units_differ(a: str, b: str) -> bool:
    first, second = units_in(a), units_in(b)
    return bool(first and second and first != second)


def _changes(answer: str, asked: list[Term]) -> set[Decimal]:
    """Its rises and falls, signed. Asked for a change or a rise, a bare number is a rise."""
    is_signed = _SIGNED_QUESTION.intersection(asked) and not FALLING.search(str(asked))
    unsaid = 1 if is_signed and parse_number(answer) else 0
    return {
        way * abs(number.value)
        for number in find_numbers(answer)
        if number.values and (way := direction(number, answer) or unsaid)
    }


def _same_news(first: list[Term], second: list[Term], asked: list[Term]) -> bool:
    """Whether both add the same to the question. One that offers a choice holds its answer."""
    known = set() if "or" in asked else set(asked) - _QUALIFIERS - _NEGATIONS
    known.add("and")  # a list may be written with commas alone
    news = [[term for term in gist(terms) if term not in known] for terms in (first, second)]
    if not news[0]:
        return bool(gist(first)) and gist(first) == gist(second)
    return news[0] == news[1]


def _states(sentence: str, brief: list[Term], asked: list[Term]) -> bool:
    """Whether `sentence` gives the few words of `brief` as its answer."""
    claim = read_terms(_ASIDE.split(sentence, maxsplit=1)[0])
    wanted = gist(brief)
    if not wanted or VERBS.intersection(brief) or _NEGATIONS.intersection(read_terms(sentence)):
        return False
    verbs = [index for index, term in enumerate(claim) if term in VERBS]
    subject, predicate = (claim[: verbs[0]], claim[verbs[-1] + 1 :]) if verbs else ([], claim)
    if gist(predicate) == wanted and (len(verbs) < 2 or not {"and", "but", "while"} & set(claim)):
        return True
    if (_QUALIFIERS - set(asked)).intersection(claim) or {"or", "than"}.intersection(predicate):
        return False
    if len(wanted) == 1 and is_value(wanted[0]):
        numbers = {term for term in claim if is_value(term) and term not in asked}
        if numbers == {wanted[0]} and (verbs or _counts_something(claim, wanted[0])):
            return True
    only_repeats = "or" not in asked and set(wanted) <= set(asked)
    is_subject = len(verbs) == 1 and gist(subject) == wanted and not only_repeats
    return is_subject and not _ranks_otherwise(predicate, asked)


def _ranks_otherwise(predicate: list[Term], asked: list[Term]) -> bool:
    """Whether it names, say, the lowest, when the question was after something else."""
    return bool(asked) and any(
        rank.intersection(predicate) and not rank.intersection(asked)
        for rank in (_HIGH, _LOW, _RUNNERS_UP)
    )


def _counts_something(claim: list[Term], number: Term) -> bool:
    """True of "42 bikes" and "The shop rented 42 bikes", but not of "June 5"."""
    terms = gist(claim)
    is_change = any(way.fullmatch(str(terms[0])) for way in (FALLING, RISING))
    return terms[0] == number or is_change or len(terms) > 2
