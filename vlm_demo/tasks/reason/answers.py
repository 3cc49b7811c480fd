"""The sentences of a reply or a step, and which part of them is its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

from vlm_demo.core.numbers import CURRENCY
from vlm_demo.tasks.reason.agreement_terms import VERBS, Term, gist, read_terms, words
from vlm_demo.tasks.reason.steps import Step

_STOP = re.compile(r"[.!?][*\"”]{0,3}(?=\s)|。")
_CLOSING_MARK = re.compile(r"[.!?。][*\"”]{0,3}\Z")
_REACH = 32  # a stop is judged by this many characters on each side, and no more

_OPENERS = (
    "The|It|Its|This|That|These|Those|There|They|Their|We|You|He|His|She|Her|I|An?|In|On|At|As|"
    "So|Therefore|Thus|Hence|Then|Next|But|However|Because|Both|According|Based|Explanation"
)
_SAME_SENTENCE = rf"(?! +(?:{_OPENERS})\b(?!\.)) +\S"
_DOTTED = r"(?:\b[A-Za-z]\.[A-Za-z]|\b(?:Inc|Ltd|Co|Corp|Bros|Jr|Sr|Ph\.D|etc))"
_SHORT_FORMS = "Mrs?|Ms|Dr|Prof|Rev|Gen|Sen|Gov|Capt|Lt|Sgt|St|Mt|Ft|Ave|Rd|Blvd|Dept|Univ|vs?|cf"
_BEFORE_NUMBERS = (
    "jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|approx|ca|est|avg|figs?|vol|pp?|ch|art|apt|"
    "ref|tel|ext|rs|fr|nr|nos"
)
# What comes before a stop, and what must follow for that stop to be inside a sentence.
_INNER_STOPS = [
    (re.compile(rf"(?:{before})\Z"), re.compile(after))
    for before, after in (
        (rf"{_DOTTED}|\b(?:{_SHORT_FORMS})", _SAME_SENTENCE),
        (rf"\b(?i:{_BEFORE_NUMBERS})|\w (?i:no)", rf" +(?:#|{CURRENCY})?\d"),
        (r"\b(?i:no)", r" +\d\S*+(?! [-+×=a-z])"),  # "No. 42", but not "No. 12 is less."
        (r"(?<![\w°.])(?<!\d )[A-Z]", rf"(?={_SAME_SENTENCE}) +[A-Z]"),  # an initial
        (r"\A\s*[A-H]", _SAME_SENTENCE),  # an option's letter
        (r"\n *\d{1,2}", " "),  # a list's number
        (r"\A\s*1", r" +(?:\w+\s*\Z|.*\n+ *2\.)"),
    )
]
_KEEPS_ITS_STOP = re.compile(rf"{_DOTTED}\.\Z")


def sentence_ends(text: str) -> Iterator[int]:
    """The position after each closing mark that has a space or line break behind it."""
    for stop in _STOP.finditer(text):
        following = text[stop.end() : stop.end() + _REACH]
        if not any(after.match(following) for after in _doubts(text, stop)):
            yield stop.end()


def settled(text: str) -> str:
    """As much of an unfinished text as splits the same way, whatever is written next."""
    for stop in _STOP.finditer(text, max(0, len(text) - _REACH)):
        if _doubts(text, stop):
            return text[: stop.end()]
    return text


def split_sentences(text: str) -> list[str]:
    """A line break ends a sentence too. Closing marks go, but "U.S." keeps its stop."""
    ends = [0, *sentence_ends(text), len(text)]
    pieces = (text[start:end] for start, end in pairwise(ends))
    lines = (line.strip() for piece in pieces for line in piece.split("\n"))
    return [_without_mark(line) for line in lines if line]


def first_sentence(text: str) -> str:
    return next(iter(split_sentences(text)), "")


def _without_mark(sentence: str) -> str:
    if _KEEPS_ITS_STOP.search(sentence[-_REACH:]):
        return sentence
    return _CLOSING_MARK.sub("", sentence).rstrip()


def _doubts(text: str, stop: re.Match[str]) -> list[re.Pattern[str]]:
    if stop[0] != ".":
        return []
    start = max(0, stop.start() - _REACH)
    return [after for before, after in _INNER_STOPS if before.search(text, start, stop.start())]


_LABEL = re.compile(
    r"[#*_ ]{0,8}(?:(?:so|thus|therefore|hence),? )?(?:the |my )?(?:final |correct |short )?answer"
    r"[*_]{0,2}(?: is\b:?|:)(?:[*_]{1,2}(?=\s|$))?\s*",
    re.I,
)
_STATEMENT = re.compile(
    r"\b(?:the|my|final|correct) answer is\b:?(?! (?:not|based|found|derived|obtained)\b)"
    r"|\bfinal answer\**:"
    r"|(?<=[.!?] )\**answer\**:",
    re.I,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){1,200})\}")
_WRAPPED = re.compile(
    r"\*{1,3}([^*]+)\*{0,3}|([^*]+)\*\*|__([^_]+)__|`([^`]+)`|\$\$?([^$]+)\$\$?|\\[(\[](.+)\\[)\]]"
    r"|\\(?:boxed|text)\{((?:[^{}]|\{[^{}]*\})+)\}"
)
_MAX_WRAPPERS = 4
_CONCLUDING = re.compile(
    r"(?:so(?! far\b)|therefore|thus|hence|(?:this|that|which) means(?: that)?"
    r"|(?:in )?conclusion)[,:]? (?=\S)",
    re.I,
)
_CONCLUSION_TITLE = re.compile(r"(?:final )?(?:conclusion|result)|conclude", re.I)
_PLAN = re.compile(
    r"\b(?:let['’]s|let (?:me|us)|(?:we|I)(?: need| must| should| will|['’]ll))\b|:$", re.I
)

_THOUGHTS_END = re.compile(r"</(?:think|thinking|thoughts)>|<answer>", re.I)
_ANSWER_LINE = re.compile(r"^[#* ]{0,8}(?:final )?answer\**:", re.I | re.M)
_EXPLANATION = re.compile(r"\n[#* ]{0,8}(?:explanation|reason(?:ing)?)\**:", re.I)
_LINE_MARKER = re.compile(r"^ *(?:#{1,6} |[-*•>] (?!\d)|1[.)] (?=\w+\.?$))", re.M)
_ITEM = re.compile(r"^ *(?:[-*•]|\d{1,2}[.)]) +(.+)", re.M)
_LIST = re.compile(rf"{_ITEM.pattern}(?:\n+{_ITEM.pattern})+", re.M)
_EMPHASIS = re.compile(r"\*\*|__|`|(?<![\w*])\*(?=\w)|(?<=\w)\*(?![\w*])")
_VERDICT = re.compile(r"(yes|no|true|false)(?:$|\s*[,;:(]| [-–—]|—| (?:it|the|there|they)\b)", re.I)
_PREAMBLE = re.compile(
    r"(?:sure(?: thing)?|certainly|of course|ok(?:ay)?|alright|\w+ question|.*\bto help|.*:)$"
    r"|(?:let['’]s|let (?:me|us)|first,|(?:we|I) (?:need|will|must)"
    r"|to (?:find|determine|answer|calculate|solve|work)\b(?:.*, (?!.*\d)|[^,]*$))",
    re.I,
)
_CONCLUDING_CLAUSE = re.compile(rf"[,;] (?:and )?(?={_CONCLUDING.pattern})", re.I)
_PICTURE = r"(?:image|picture|photo(?:graph)?|chart|graph|figure|diagram|table|document|page)"
SCENE = re.compile(
    rf"\A(?:(?:the|this) (?:\w+ )?{_PICTURE} (?:shows|depicts|features|displays|contains|is of)"
    rf"|(?:this|it) is an? {_PICTURE} of) (?:that )?",
    re.I,
)
_MAX_BARE_WORDS = 5
_SENTENCE_WORDS = VERBS | words("i we it they shows show depicts features")
_ASKS_FOR_A_NAME = words("which who whose where")
_LINKS = words("and or to for from by than what how many much do does did") | _ASKS_FOR_A_NAME
# The words of a question that ask for a result, and those of a sentence that gives it.
_RESULTS = [
    (words(asking), words(giving))
    for asking, giving in (
        ("difference gap than", "difference gap"),
        ("total sum together altogether combined", "total sum together altogether combined"),
        ("average mean", "average mean"),
    )
]


def stated_answer(text: str) -> str:
    """The last answer that `text` boxes or announces, or nothing."""
    if boxed := _BOXED.findall(text):
        return bare_answer(boxed[-1])
    ends = [statement.end() for statement in _STATEMENT.finditer(text)]
    return bare_answer(first_sentence(text[ends[-1] :].lstrip("* \n"))) if ends else ""


def concluded_answer(step: Step) -> str:
    """What a last step concludes, by its title or by closing with "So ...", or nothing."""
    last = "".join(split_sentences(step.content.replace("**", ""))[-1:])
    if opening := _CONCLUDING.match(last):
        answer = last[opening.end() :]
    else:
        answer = step.content if _CONCLUSION_TITLE.fullmatch(step.title) else ""
    return "" if _PLAN.search(answer) else bare_answer(answer)


def bare_answer(text: str) -> str:
    """Drop a leading "Answer:", and the emphasis and full stop around a lone sentence."""
    text = _without_label(text)
    for _ in range(_MAX_WRAPPERS):
        if text.endswith(".") and not text.endswith(".."):
            sentence = first_sentence(text)
            text = sentence if sentence == text[:-1] else text
        if wrapped := _WRAPPED.fullmatch(text):
            text = _without_label(wrapped[wrapped.lastindex or 0])
    return text


def _without_label(text: str) -> str:
    text = text.strip()
    label = _LABEL.match(text)
    return text[label.end() :] if label else text


@dataclass(frozen=True)
class FoundAnswer:
    """`readings` has several sentences when nothing tells which of them is meant."""

    readings: list[str]
    remarks: list[str]


def verdict(answer: str) -> str:
    found = _VERDICT.match(answer)
    return "" if not found else "yes" if found[1].lower() in ("yes", "true") else "no"


def short_answer(text: str) -> str:
    """The final answer alone: a sentence with the first line to itself, or else the likeliest."""
    lines = _answer_lines(text)
    if len(lines) > 1 and len(lines[0]) == 1:
        return bare_answer(lines[0][0])
    return next(iter(find_answer(text, []).readings), "")


def find_answer(text: str, asked: list[Term]) -> FoundAnswer:
    lines = _answer_lines(text)
    sentences = [bare_answer(sentence) for line in lines for sentence in line]
    if len(lines) > 1 and _opens_with_answer(lines):
        return FoundAnswer(sentences[:1], [])
    if not sentences or verdict(sentences[0]) or (len(sentences) > 1 and _is_bare(sentences[0])):
        return FoundAnswer(sentences[:1], sentences[1:])
    clauses = [clause for sentence in sentences for clause in _CONCLUDING_CLAUSE.split(sentence)]
    best = _likeliest(clauses, asked)
    readings = [bare_answer(_without_concluding_word(clause)) or clause for clause in best]
    return FoundAnswer(readings, [clause for clause in clauses if clause not in best])


def _answer_lines(text: str) -> list[list[str]]:
    """The sentences of each line, less the thoughts, courtesies and labelled explanation."""
    text = _THOUGHTS_END.split(text)[-1].split("</answer>")[0].strip()
    head = _EXPLANATION.split(text)[0].strip()
    is_summary = head != text and "\n" not in head and _is_bare(head) and not _PREAMBLE.match(head)
    if not is_summary and (labelled := _ANSWER_LINE.search(text)):
        return [line[:1] for line in _lines(text[labelled.start() :])[:1]]
    lines = _lines(head)
    stands_alone = len(lines) > 1 and len(lines[0]) == 1 and _is_bare(lines[0][0])
    if not stands_alone and (stated := stated_answer(head)):
        return [[_EMPHASIS.sub("", stated).strip()]]
    return lines


def _lines(text: str) -> list[list[str]]:
    text = _LINE_MARKER.sub("", _LIST.sub(_flatten_list, text))
    lines = [split_sentences(line) for line in _without_label(_EMPHASIS.sub("", text)).split("\n")]
    kept = [[sentence for sentence in line if not _PREAMBLE.match(sentence)] for line in lines]
    return list(filter(None, kept)) or list(filter(None, lines))


def _flatten_list(found: re.Match[str]) -> str:
    """Short items make one answer between them; long ones are sentences."""
    items = [item.strip() for item in _ITEM.findall(found[0])]
    if all(len(item.split()) <= _MAX_BARE_WORDS for item in items):
        return ", ".join(item.removesuffix(".") for item in items)
    return " ".join(f"{item.removesuffix('.')}." for item in items)


def _is_bare(sentence: str) -> bool:
    """Whether this is a name or a value, rather than a statement."""
    count = len(sentence.split())
    limit = 2 if sentence.startswith("The ") else _MAX_BARE_WORDS
    return count <= limit and _SENTENCE_WORDS.isdisjoint(read_terms(sentence))


def _opens_with_answer(lines: list[list[str]]) -> bool:
    """Whether this is an answer on a line of its own and then the reason for it."""
    first, *others = lines[0]
    if others or SCENE.match(first):
        return False
    is_explained = len(lines) == 2 and not _CONCLUDING.match(lines[1][0])
    return _is_bare(first) or (is_explained and len(_numbers(read_terms(first))) < 2)


def _likeliest(clauses: list[str], asked: list[Term]) -> list[str]:
    ranks = [_rank(clause, asked) for clause in clauses]
    top = max(ranks)
    best = [clause for clause, rank in zip(clauses, ranks, strict=True) if rank == top]
    if _CONCLUDING.match(best[-1]) and top[2]:
        return best[-1:]
    numbers = [_numbers(read_terms(clause)) for clause in best]
    are_rivals = numbers[0] and any(other and other != numbers[0] for other in numbers)
    return best if are_rivals else best[:1]


def _rank(clause: str, asked: list[Term]) -> tuple[bool, bool, bool, int]:
    """Whether it could be the answer, names the result, concludes, and echoes the question."""
    terms = gist(read_terms(_without_concluding_word(clause)))
    news = [term for term in terms if term not in asked]
    echoes = len(set(terms).intersection(asked) - _LINKS)
    has_value = bool(_numbers(news)) and _ASKS_FOR_A_NAME.isdisjoint(asked)
    could_answer = has_value if {"many", "much"}.intersection(asked) else bool(terms)
    names_result = has_value and any(
        giving.intersection(terms) and (not asked or asking.intersection(asked))
        for asking, giving in _RESULTS
    )
    refers_back = re.match(r"(?:it|they|this|that)\b", _without_concluding_word(clause), re.I)
    is_relevant = has_value or (not refers_back and (echoes > 0 or not asked))
    concludes = is_relevant and bool(_CONCLUDING.match(clause))
    return could_answer, names_result, concludes, echoes if news or "or" in asked else 0


def _without_concluding_word(clause: str) -> str:
    found = _CONCLUDING.match(clause)
    return clause[found.end() :] if found else clause


def _numbers(terms: list[Term]) -> set[Decimal]:
    return {term for term in terms if isinstance(term, Decimal)}
