"""Multiple choice: a row's options, and the one that an answer picks."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from vlm_demo.tasks.reason.agreement import same_answer

ASK_FOR_A_LETTER = "Answer with the letter of the right option."
_LETTER = r"[(\[]?([A-Za-z])[)\]]?"
_ANNOUNCED = (
    r"(?i:\b(?:answer|option|choice)(?: is)?[:：]?(?: option)?) ?[(\[]?([A-Z])\b"
    r"(?!(?<=[AI]) (?!because|since|as\b)[a-z])"  # not the word, as in "A boat"
)
_LEADING = r"[(\[]?([A-Z])[.:)\]](?: |$)"


def with_options(question: str, hint: str, options: Mapping[str, str]) -> str:
    listed = [f"{letter}. {text}" for letter, text in options.items()]
    return "\n".join([*[f"Hint: {hint}"] * bool(hint), question, *listed])


def as_choice(text: str, row: Mapping[str, Any]) -> str:
    """The letter that `text` picks among an output row's options. Otherwise the text itself."""
    options = row.get("options")
    if not isinstance(options, dict):  # a field may have this name
        return text
    plain = " ".join(re.sub(r"[*`]", "", text).split())
    whole = _wording(plain)
    worded = {letter: _wording(option) for letter, option in options.items()}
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


def _wording(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".。")
