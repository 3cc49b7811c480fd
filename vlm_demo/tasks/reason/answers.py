"""The sentences of a reply or a step, and which part of them is its answer."""

import re

from vlm_demo.core.numbers import find_numbers
from vlm_demo.tasks.reason.agreement_terms import VERBS, read_terms

# A stop after an initial or a short form ends a sentence only if a sentence's first word follows.
_SHORT_FORM = r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|Mt|Inc|Ltd|Co|Corp|Jr|vs|etc)"
_BEFORE_A_NUMBER = r"\b(?i:jan|feb|mar|apr|ju[nl]|aug|sept?|oct|nov|dec|approx|ca|fig|rs|fr|n[or])"
_STOP = re.compile(
    rf"{_SHORT_FORM}\. (?!(?:The|It|This|That|There|They|He|She|In|So)\b)"
    rf"|{_BEFORE_A_NUMBER}\. (?=\d\S*+(?! [-+×=a-z]))|(?P<end>(?:[.!?](?=\s|\Z)|。|\n)\s*)"
)
_LABEL = re.compile(
    r"\A[#*_ ]{0,8}(?:(?:so|thus|therefore|hence),? )?(?:the |my )?(?:final |correct |short )?"
    r"answer[*_]{0,2}(?: is\b:?|:)(?:[*_]{1,2}(?=\s|$))?\s*",
    re.I,
)
_STATEMENT = re.compile(
    r"\b(?:the|my|final|correct) answer is\b:?(?! (?:not|based|found|derived|obtained)\b)"
    r"|(?:\bfinal |(?<=[.!?] )|^)[#* ]{0,8}answer\**:|<answer>",
    re.I | re.M,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){1,200})\}")
_MARKUP = re.compile(r"\*\*|__|`|(?<![\w*])\*(?=\w)|(?<=\w)\*(?![\w*])|</answer>|^#{1,6} ", re.M)
_ITEM = re.compile(r"^ *(?:[-*•]|\d{1,2}[.)](?= \w+$)) +", re.M)
_CONCLUDING = re.compile(
    r"(?:\A|, )(?:so(?! far| we\b)|therefore|thus|hence|(?:in )?conclusion|result)[,:]? (.+)", re.I
)
_PREAMBLE = re.compile(
    r"(?:sure|certainly|of course|ok(?:ay)?|.*:)$|(?:let['’]s|let me|to find|to determine)\b\D*$",
    re.I,
)
_MAX_BARE_WORDS = 5


def split_sentences(text: str) -> list[str]:
    """A line break ends a sentence too. Closing marks go, but "U.S." keeps its stop."""
    marked = _STOP.sub(lambda stop: "\0" if stop["end"] else stop[0], text)
    sentences = filter(None, map(str.strip, marked.split("\0")))
    return [re.sub(r"(?<=\b[A-Z]\.[A-Z])\Z", ".", sentence) for sentence in sentences]


def stated_answer(text: str) -> str:
    """The last answer that `text` boxes or announces, or nothing."""
    _, *said = _STATEMENT.split(text)
    found = _BOXED.findall(text)[-1:] or split_sentences(_MARKUP.sub("", "".join(said[-1:])))
    return found[0] if found else ""


def concluded_answer(text: str) -> str:
    """What its last sentence concludes, as with "So ...", or nothing."""
    found = _CONCLUDING.search("".join(split_sentences(text.replace("**", ""))[-1:]))
    return found[1] if found else ""


def bare_answer(text: str) -> str:
    """Drop a leading "Answer:", and the markup and full stop around a lone sentence."""
    text = _LABEL.sub("", text.strip())
    if boxed := _BOXED.fullmatch(text.strip("$\\()[]. ").replace("boxed", "\\boxed", 1)):
        return boxed[1]
    sentences = split_sentences(_MARKUP.sub("", text))
    return sentences[0] if len(sentences) == 1 else text


def short_answer(text: str, question: str = "") -> str:
    """The final answer alone: the bare one that opens a reply, or else the likeliest sentence."""
    text = re.split(r"(?i)</(?:think|thinking|thoughts)>", text)[-1].strip()
    text = re.split(r"(?i)\n[#* ]{0,8}(?:explanation|reason(?:ing)?)\**:", text)[0]
    listed = _ITEM.sub("", re.sub(r"(?m)(^[-*•] .{1,40})\n(?=[-*•] )", r"\1,", text))
    sentences = split_sentences(_LABEL.sub("", _MARKUP.sub("", re.sub(",[-*•] ", ", ", listed))))
    sentences = [each for each in sentences if not _PREAMBLE.match(each)] or sentences or [""]
    first = sentences[0]
    is_bare = len(first.split()) <= _MAX_BARE_WORDS and VERBS.isdisjoint(read_terms(first))
    if is_bare and len(sentences) > 1 and not re.match(r"(?:I|We|The \w+ \w+)\b", first):
        return first
    if stated := stated_answer(text):
        return stated
    if re.match(r"(?i)(?:yes|no)\b", first) or re.match(rf"{re.escape(first)}\.?\n\n(?!The)", text):
        return first
    asked = set(read_terms(question))

    def rank(sentence: str) -> tuple[bool, ...]:
        terms, numbers = set(read_terms(sentence)), find_numbers(concluded_answer(sentence))
        is_result = bool(terms & {"difference", "total", "sum", "average", "together"})
        is_last = (
            all(map(find_numbers, sentences)) and sentence == sentences[-1] and len(sentences) > 2
        )
        return is_result, bool(numbers) or is_last, bool(terms - asked)

    best = max(sentences, key=rank)
    return concluded_answer(best) or best
