"""Whether free-text answers say the same thing. When in doubt, they do not."""

import re
from collections.abc import Iterable
from decimal import Decimal

from vlm_demo.tasks.reasoning.agreement_terms import Term, read_terms
from vlm_demo.tasks.reasoning.chain_answer import (
    bare_answer,
    first_sentence,
    stated_answer,
    without_label,
)

_THOUGHTS_END = re.compile(r"</(?:think|thinking|thoughts)>|<answer>", re.I)
_ANSWER_LINE = re.compile(r"^[#* ]{0,8}(?:final )?answer\**:", re.I | re.M)
_LINE_MARKER = re.compile(r"\A(?:#{1,6} |[-*•>] (?!\d)|1[.)] (?=\w+\.?$|.*\n+2[.)] ))")
_EMPHASIS = re.compile(r"\*\*|__|`|(?<![\w*])\*(?=\w)|(?<=\w)\*(?![\w*])")
_VERDICT = re.compile(r"(yes|no|true|false)(?:$|\s*[,;:(]| [-–—]|—| (?:it|the|there|they)\b)", re.I)
_ASIDE = re.compile(r",? (?:because|since|as shown)\b|, (?:with|at|which|as)\b| with \d| \(")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VERBS = _words("is are was were has have had equals = :")
_FILLERS = _VERBS | _words(
    "in on at of with it its there that this about approximately around roughly"
)
_NEGATIONS = _words("not no never neither nor none cannot except without")
# These change what a number or name next to them claims.
_QUALIFIERS = _words(
    "than or between over under above below before after almost nearly twice half times < > ≤ ≥"
)
_HIGH = _words("most more highest higher largest larger biggest bigger greatest greater best top")
_LOW = _words("least less lowest lower smallest smaller fewest fewer worst bottom")
_RUNNERS_UP = _words("second third next")


def short_answer(text: str) -> str:
    """The final answer alone, from a reply that may go on to explain it."""
    text = _THOUGHTS_END.split(text)[-1].split("</answer>")[0].strip()
    if labelled := _ANSWER_LINE.search(text):
        text = text[labelled.start() :]
    elif stated := stated_answer(text):
        return _EMPHASIS.sub("", stated).strip()
    text = without_label(_EMPHASIS.sub("", _LINE_MARKER.sub("", text)))
    lead_in, _, rest = text.partition("\n")
    if lead_in.rstrip().endswith(":") and rest.strip():
        text = _LINE_MARKER.sub("", rest.strip())
    return bare_answer(first_sentence(text))


def same_answer(a: str, b: str, question: str = "") -> bool:
    a, b = short_answer(a), short_answer(b)
    first, second = read_terms(a), read_terms(b)
    if not first or not second or _currencies_differ(a, b):
        return False
    if first == second:
        return True
    if _verdict(a) or _verdict(b):
        return _verdict(a) == _verdict(b)
    if _NEGATIONS.intersection(first) != _NEGATIONS.intersection(second):
        return False
    asked = read_terms(question)
    return _same_news(first, second, asked) or _states(a, second, asked) or _states(b, first, asked)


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


def _verdict(answer: str) -> str:
    found = _VERDICT.match(answer)
    return "" if not found else "yes" if found[1].lower() in ("yes", "true") else "no"


def _currencies_differ(a: str, b: str) -> bool:
    first, second = (set(re.findall("[$€£¥₹%]", answer)) for answer in (a, b))
    return bool(first and second and first != second)


def _gist(terms: list[Term]) -> list[Term]:
    return [term for term in terms if term not in _FILLERS]


def _same_news(first: list[Term], second: list[Term], asked: list[Term]) -> bool:
    """Whether both add the same to the question. One that offers a choice holds its answer."""
    known = set() if "or" in asked else set(asked) - _QUALIFIERS - _NEGATIONS
    news = [[term for term in _gist(terms) if term not in known] for terms in (first, second)]
    if not news[0]:
        return bool(_gist(first)) and _gist(first) == _gist(second)
    return news[0] == news[1]


def _states(sentence: str, brief: list[Term], asked: list[Term]) -> bool:
    """Whether `sentence` gives the few words of `brief` as its answer."""
    claim = read_terms(_ASIDE.split(sentence, maxsplit=1)[0])
    wanted = _gist(brief)
    if not wanted or _VERBS.intersection(brief) or _NEGATIONS.intersection(read_terms(sentence)):
        return False
    verbs = [index for index, term in enumerate(claim) if term in _VERBS]
    subject, predicate = (claim[: verbs[0]], claim[verbs[-1] + 1 :]) if verbs else ([], claim)
    if _gist(predicate) == wanted and (len(verbs) < 2 or not {"and", "but", "while"} & set(claim)):
        return True
    if (_QUALIFIERS - set(asked)).intersection(claim) or {"or", "than"}.intersection(predicate):
        return False
    if len(wanted) == 1 and isinstance(wanted[0], Decimal):
        numbers = {term for term in claim if isinstance(term, Decimal) and term not in asked}
        if numbers == {wanted[0]} and (verbs or _counts_something(claim, wanted[0])):
            return True
    only_repeats = "or" not in asked and set(wanted) <= set(asked)
    is_subject = len(verbs) == 1 and _gist(subject) == wanted and not only_repeats
    return is_subject and not _ranks_otherwise(predicate, asked)


def _ranks_otherwise(predicate: list[Term], asked: list[Term]) -> bool:
    """Whether it names, say, the lowest, when the question was after something else."""
    return bool(asked) and any(
        rank.intersection(predicate) and not rank.intersection(asked)
        for rank in (_HIGH, _LOW, _RUNNERS_UP)
    )


def _counts_something(claim: list[Term], number: Term) -> bool:
    """True of "42 bikes" and "The shop rented 42 bikes", but not of "June 5"."""
    gist = _gist(claim)
    return gist[0] == number or len(gist) > 2
