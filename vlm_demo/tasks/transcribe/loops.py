"""Telling a model that is stuck from a page that really repeats itself."""

import re
from collections import Counter
from collections.abc import Callable

_SHORTEST_LOOP = 300  # characters; anything shorter costs little to wait for
_FEWEST_REPEATS = 5
_LONGEST_UNIT = 1500
_PROBE = 24
# What a page has room for, where there are no words to count: dot leaders and empty table rows.
_LONGEST_LINE = 1000
_MOST_ROWS = 120
_MISREAD_ALLOWANCE = 1.5
_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>|\\[a-zA-Z]+|&\w+;")


def words_of(text: str) -> Counter[str]:
    """Each Chinese or Japanese character counts as a word."""
    return Counter(re.findall(r"[\u3040-\u9fff]|[^\W_]+", _MARKUP.sub(" ", text).casefold()))


def is_looping(reply: str, page_words: Callable[[], Counter[str]]) -> bool:
    """Whether the reply ends in more repeats than the page holds. Asks for its words only then."""
    reply = reply.replace("\\n", "\n")  # as JSON writes it
    unit = _repeating_unit(reply)
    if not unit:
        return False
    count = _repeats(reply, unit)
    # The unit may begin inside a word or a tag, so take the words that every copy adds.
    words = words_of(unit * 3) - words_of(unit * 2)
    if not words:
        is_row = unit.strip() and ("\n" in unit or "<tr" in unit * 2)
        return count > _MOST_ROWS if is_row else count * len(unit) > _LONGEST_LINE
    on_page = page_words()
    supported = sorted(on_page[word] / times for word, times in words.items())
    return count > _MISREAD_ALLOWANCE * supported[len(supported) // 2] + _FEWEST_REPEATS


def _repeating_unit(text: str) -> str:
    """The shortest piece of which the text ends in many copies."""
    probe, end = text[-_PROBE:], len(text) - 1
    while (found := text.rfind(probe, max(0, len(text) - _LONGEST_UNIT - _PROBE), end)) >= 0:
        unit = text[found + _PROBE :]
        if not unit:
            break
        if text.endswith(unit * max(_FEWEST_REPEATS, _SHORTEST_LOOP // len(unit))):
            return unit
        end = found + _PROBE - 1
    return ""


def _repeats(text: str, unit: str) -> int:
    count = 0
    while text.endswith(unit, 0, len(text) - count * len(unit)):
        count += 1
    return count
