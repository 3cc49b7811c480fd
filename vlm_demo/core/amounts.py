"""A number with what a document prints around it: a scale, or a sign that stands apart."""

import re
from dataclasses import replace

from vlm_demo.core.numbers import CURRENCY, SCALES, Number, find_numbers

_LETTERS = {"k": 10**3, "m": 10**6, "b": 10**9}  # only after money: 5 m may be metres
_SCALE = re.compile(rf" ?({'|'.join(SCALES)}|[kmb])(?![a-z])(?:\.? ?{CURRENCY})?", re.I)
# Between words and a number, a dash only parts them. Japanese accounts use a triangle.
_MINUS = re.compile(r"(?:\A|(?<=[:：] ))[-−–] \Z|[△▲] ?\Z")
CREDIT = re.compile(r" ?(?:CR|Cr)\b")
_WIDE_COMMA = re.compile(r"(?<=[０-９])，(?=[０-９]{3})")


def find_amounts(text: str, point: str = "") -> list[Number]:
    """Like `find_numbers`, for values that are kept: $1.5 million is 1500000."""
    found = find_numbers(_WIDE_COMMA.sub(",", text), point)
    return [_widened(number, text) for number in found]


def _widened(number: Number, text: str) -> Number:
    (start, end), factor = number.span, 1
    if scale := _SCALE.match(text, end):
        word = scale[1].lower()
        factor = SCALES.get(word) or (_LETTERS[word] if number.unit not in ("", "%") else 1)
        end = scale.end() if factor > 1 else end
    if credit := CREDIT.match(text, end):
        end = credit.end()
    if not number.sign and (minus := _MINUS.search(text, max(0, start - 2), start)):
        start, factor = minus.start(), -factor
    values = tuple(value * factor for value in number.values)
    return replace(number, span=(start, end), written=text[start:end], values=values)
