"""Whether free-text answers say the same thing. When in doubt, they do not."""

import re
from collections.abc import Iterable
from decimal import Decimal

from vlm_demo.core.numbers import FALLING, RISING, direction, find_numbers
from vlm_demo.tasks.reason.agreement_terms import VERBS, Term, gist, read_terms
from vlm_demo.tasks.reason.answers import short_answer, split_sentences

_ASIDE = re.compile(
    r"\A(?:according to|based on|in th(?:e|is)) [^,\d]{1,60}, "
    r"|(?:,? (?:because|since|as shown)|, (?:with|at|which|as))\b.*|(?<!\bis)(?<!\bwas) \(.*",
    re.I,
)
_OPTION = re.compile(r"(?:[Oo]ption )?\(?([A-H])[.):] +(\S.*)")
_VERDICT = re.compile(r"(?:(yes|true)|no|false)(?:$|\s*[,;:(—]| (?:[-–]|it|the|there)\b)", re.I)
# These change what a number or name next to them claims.
_QUALIFIERS = {"not", "no", "never", "none", "except", "than", "or", "and", "between", "<", ">"}
_QUALIFIERS |= {"over", "under", "above", "below", "before", "after", "ago", "twice", "half"}
_QUALIFIERS |= {"nicht", "mehr", "weniger", "oder", "más", "menos", "pas", "moins", "ou"}
_QUALIFIERS |= {"не", "более", "менее", "больше", "меньше", "или"}
_LOW = {"least", "less", "lowest", "lower", "smallest", "smaller", "fewest", "fewer", "second"}
_NUMBERED = r"(?:version|release|section|chapter|clause|article|paragraph)"
_NUMBERING = re.compile(rf"\b(?:which|what)(?: is the| \w+)? {_NUMBERED}|{_NUMBERED} \d+\.\d", re.I)
_UNIT_NAMES = {"dollar": "$", "euro": "€", "percent": "%"}


def same_answer(a: str, b: str, question: str = "") -> bool:
    first, second = (_ASIDE.sub("", short_answer(text, question)) for text in (a, b))
    asked, ours, theirs = map(read_terms, (question, first, second))
    if not (ours and theirs) or _conflict(first, second, question) or _part_ways(a, b):
        return False
    verdicts = [found and bool(found[1]) for found in map(_VERDICT.match, (first, second))]
    if verdicts != [None, None]:  # what follows a "no" is often the real answer
        grounds = [set(gist(read_terms(text)[1:])) for text in (a, b)]
        is_rival = not (verdicts[0] or grounds[0] <= grounds[1] or grounds[1] <= grounds[0])
        return verdicts[0] == verdicts[1] and not is_rival
    known = {"and"} if "or" in asked else set(asked) - _QUALIFIERS | {"and"}
    news = [[term for term in gist(terms) if term not in known] for terms in (ours, theirs)]
    if ours == theirs or (news[0] and news[0] == news[1]):
        return True
    return _states(first, gist(theirs), asked) or _states(second, gist(ours), asked)


def tally(answers: Iterable[str], question: str = "") -> list[tuple[str, int]]:
    """Each distinct answer, in its shortest wording, with its votes; ties keep their order."""
    groups: list[list[str]] = []
    for answer in filter(read_terms, map(short_answer, answers)):
        alike = (g for g in groups if all(same_answer(member, answer, question) for member in g))
        if group := next(alike, None):
            group.append(answer)
        else:
            groups.append([answer])
    return sorted(((min(group, key=len), len(group)) for group in groups), key=lambda row: -row[1])


def _conflict(a: str, b: str, question: str) -> bool:
    """Whether equal numbers differ in unit or direction, or as 3.1 and 3.10 do as versions."""
    unsaid = int(bool(RISING.search(question)) and not FALLING.search(question))
    facts = []
    for text in (a, b):
        numbers = find_numbers(text)
        units = {unit for name, unit in _UNIT_NAMES.items() if re.search(rf"\d {name}", text)}
        ways = {direction(n, text) or unsaid * (n.written == text) for n in numbers}
        is_numbering = _NUMBERING.search(f"{question}\n{a}\n{b}")
        digits = {n.digits for n in numbers if is_numbering and "." in n.digits}
        facts.append((units | {n.unit for n in numbers if n.unit}, ways - {0}, digits))
    return any(ours and theirs and ours != theirs for ours, theirs in zip(*facts, strict=True))


def _part_ways(a: str, b: str) -> bool:
    """Whether two replies begin alike and go on otherwise, in case the answers lie there."""
    (first, *ours), (second, *theirs) = (split_sentences(text) or [""] for text in (a, b))
    return bool(ours and theirs) and first == second and "shows" in first and ours != theirs


def _states(sentence: str, brief: list[Term], asked: list[Term]) -> bool:
    """Whether `sentence` gives the few words of `brief` as its answer."""
    if option := _OPTION.fullmatch(sentence):
        return brief in ([option[1].lower()], read_terms(option[2]))
    claim = read_terms(sentence)
    if not brief or (_QUALIFIERS - (set(asked) - {"or", "than"}) - set(brief)).intersection(claim):
        return False
    verbs = [index for index, term in enumerate(claim) if term in VERBS]
    if verbs and gist(claim[verbs[-1] + 1 :]) == brief:
        return True
    numbers = [
        term for term in claim if not str(term)[0].isalpha() and term not in (*asked, *VERBS)
    ]
    falls = [
        -n.value
        for n in find_numbers(sentence)
        if n.values and direction(n, sentence) < 0 < n.value
    ]
    is_count = verbs or len(claim) > 2 or isinstance(claim[0], Decimal) or falls
    if len(brief) == 1 and brief in (numbers, falls) and is_count:
        return True
    is_subject = len(verbs) == 1 and gist(claim[: verbs[0]]) == brief
    only_repeats = "or" not in asked and set(brief) <= set(asked)
    ranks_otherwise = asked and bool(_LOW.intersection(claim)) != bool(_LOW.intersection(asked))
    return is_subject and not only_repeats and not ranks_otherwise
