"""Finding a stated answer in prose, and peeling the label and emphasis off it."""

import re

from vlm_demo.tasks.reasoning.chain_sentences import first_sentence, split_sentences
from vlm_demo.tasks.reasoning.chain_step import Step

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
CONCLUDING = re.compile(
    r"(?:so(?! far\b)|therefore|thus|hence|(?:this|that|which) means(?: that)?"
    r"|(?:in )?conclusion)[,:]? (?=\S)",
    re.I,
)
_CONCLUSION_TITLE = re.compile(r"(?:final )?(?:conclusion|result)|conclude", re.I)
_PLAN = re.compile(
    r"\b(?:let['’]s|let (?:me|us)|(?:we|I)(?: need| must| should| will|['’]ll))\b|:$", re.I
)


def stated_answer(text: str) -> str:
    """The last answer that `text` boxes or announces, or nothing."""
    if boxed := _BOXED.findall(text):
        return bare_answer(boxed[-1])
    ends = [statement.end() for statement in _STATEMENT.finditer(text)]
    return bare_answer(first_sentence(text[ends[-1] :].lstrip("* \n"))) if ends else ""


def concluded_answer(step: Step) -> str:
    """What a last step concludes, by its title or by closing with "So ...", or nothing."""
    last = "".join(split_sentences(step.content.replace("**", ""))[-1:])
    if opening := CONCLUDING.match(last):
        answer = last[opening.end() :]
    else:
        answer = step.content if _CONCLUSION_TITLE.fullmatch(step.title) else ""
    return "" if _PLAN.search(answer) else bare_answer(answer)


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
