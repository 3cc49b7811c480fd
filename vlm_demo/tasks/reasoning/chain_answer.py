"""Finding a stated answer in prose, and peeling the label and emphasis off it."""

import re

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
_SENTENCE_END = re.compile(r"[.!?](?=[*\"”]{0,3}(?:\s|$))|[。\n]")
_INITIALS = re.compile(r"(?:\b[A-Za-z]\.){2}\Z|\b(?:Inc|Ltd|Co|Jr|etc)\.\Z")
_ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|Prof|St|Mt|vs|approx|Fig)\.\Z")
_NUMBERED_NAME = re.compile(r"(?:\b(?:Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)|\w No)\. \d\Z")
_MIDDLE_INITIAL = re.compile(r"[A-Z][a-z]+ [A-Z]\. (?!The\b|It\b|This\b)[A-Z][a-z]+\b(?! [a-z])")
_NEW_SENTENCE = re.compile(r" (?:The|It|Its|This|That|There|We|I)\b")


def stated_answer(text: str) -> str:
    """The last answer that `text` boxes or announces, or nothing."""
    if boxed := _BOXED.findall(text):
        return bare_answer(boxed[-1])
    ends = [statement.end() for statement in _STATEMENT.finditer(text)]
    return bare_answer(first_sentence(text[ends[-1] :].lstrip("* \n"))) if ends else ""


def bare_answer(text: str) -> str:
    """Drop a leading "Answer:", and the emphasis and full stop around a lone sentence."""
    text = without_label(text)
    for _ in range(_MAX_WRAPPERS):
        if text.endswith(".") and not text.endswith(".."):
            sentence = first_sentence(text)
            text = sentence if sentence == text[:-1] else text
        if wrapped := _WRAPPED.fullmatch(text):
            text = without_label(wrapped[wrapped.lastindex or 0])
    return text


def without_label(text: str) -> str:
    text = text.strip()
    label = _LABEL.match(text)
    return text[label.end() :] if label else text


def first_sentence(text: str) -> str:
    """Up to the first line break or closing mark; the stop of "U.S." belongs to the word."""
    for mark in _SENTENCE_END.finditer(text):
        start, end = mark.span()
        if mark[0] != ".":
            return text[:start].rstrip()
        nearby = max(0, start - 20)
        if _INITIALS.search(text, nearby, end):
            if _NEW_SENTENCE.match(text, end):
                return text[:end]
        elif not _is_abbreviation(text, nearby, end):
            return text[:start].rstrip()
    return text.rstrip()


def _is_abbreviation(text: str, nearby: int, end: int) -> bool:
    name = _MIDDLE_INITIAL.search(text[nearby : end + 30])
    return bool(
        _ABBREVIATION.search(text, nearby, end)
        or _NUMBERED_NAME.search(text, nearby, end + 2)
        or (name and name.start() < end - nearby < name.end())
    )
