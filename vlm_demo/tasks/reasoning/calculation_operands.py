"""Naming each value of "the highest and lowest bar" or "sales in 2019 and 2020" in full."""

import re

_MAX_VALUES = 6
_COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "2": 2, "3": 3, "4": 4, "5": 5}
_ORDINALS = ("", "second ", "third ", "fourth ", "fifth ")
_COUNT = "|".join(_COUNTS)
_RANK = (
    "largest|biggest|highest|greatest|tallest|longest|maximum|max|top|"
    "smallest|lowest|least|shortest|minimum|min|bottom|first|last|leftmost|rightmost"
)
_RANK_SYNONYMS = {"top": "largest", "bottom": "smallest", "least": "smallest"}
_SEVERAL_RANKS = re.compile(
    rf"(?:.*\b(?:of|between) )?(?:the )?"
    rf"(?:({_COUNT}) ({_RANK})|({_RANK}) ({_COUNT}))(?: ([\w ]*?\w)s?)?( (?:in|of|for) .+)?",
    re.I,
)
_ALL_OF_A_FEW = re.compile(
    r"(?:(?:the )?values? of )?(?:all (?:of )?)?(?:the )?(two|three|both) (bar|segment|value)s",
    re.I,
)
_YEAR = r"(?:1[89]|20)\d\d"
_YEARS = re.compile(rf"(.*?) ?(?:\b(?:from|between|in|during) )?({_YEAR}) (?:to|till) ({_YEAR})")
_AND = re.compile(r",? (?:and|&|plus) |, ", re.I)
_PREPOSITION = re.compile(r"\b(?:of|in|for|from|on|at|by|among|during|who) ", re.I)
_SETTING = re.compile(r" (?:in|for|during|among) .+", re.I)
_LONE_ADJECTIVE = re.compile(
    rf"(?:the )?(?:(?:second|third|light|dark) )?(?:{_RANK}|second|third|"
    r"red|orange|yellow|green|blue|purple|pink|brown|gr[ae]y|black)\b",
    re.I,
)
_MEASURE = re.compile(
    r"\b(?:values?|number|share|percent(?:age)?|amount|price|cost|rate|count|score|total)\b", re.I
)
_EMPTY_LEAD = re.compile(r"\A(?:(?:the|both) )*(?:years? (?=\d))?", re.I)


def listed_values(phrase: str) -> list[str]:
    """Each value that the phrase lists; none if it does not say which they are."""
    names = _ranked(phrase) or _yearly(phrase) or spelled_out(_AND.split(phrase))
    return names if 2 <= len(set(names)) == len(names) <= _MAX_VALUES else []


def spelled_out(items: list[str]) -> list[str]:
    """Each item with the words that they share, which English gives only once."""
    items = [item.strip() for item in items]
    if not all(items):
        return []
    first, last = items[0], items[-1]
    lead = setting = ""
    if (shared := _SETTING.search(last)) and not _says_where(first, last):
        setting, last = shared[0], last[: shared.start()]
    if (places := list(_PREPOSITION.finditer(first))) and not _MEASURE.search(last):
        if _PREPOSITION.match(last):
            lead, first = first[: places[-1].start()], first[places[-1].start() :]
        elif not _PREPOSITION.search(last):
            lead, first = first[: places[-1].end()], first[places[-1].end() :]
    noun = last[found.end() :] if (found := _LONE_ADJECTIVE.match(last)) else ""
    parts = [first, *items[1:-1], last] if len(items) > 1 else [items[0]]
    parts = [part + noun if _LONE_ADJECTIVE.fullmatch(part) else part for part in parts]
    return [value_name(f"{lead}{part}{setting}") for part in parts]


def value_name(words: str) -> str:
    """Words that fit both "What is …?" and "… is 5."."""
    bare = _EMPTY_LEAD.sub("", words.strip())
    bare = re.sub(r"\b(value|bar|segment)s\b", r"\1", bare)
    if re.fullmatch(_YEAR, bare):
        return f"the value in {bare}"
    if _PREPOSITION.match(bare):
        return f"the value {bare}"
    if re.fullmatch(_RANK, bare, re.I):
        return f"the {bare} value"
    if _MEASURE.search(bare):
        return f"the {bare}"
    has_article = words.lower().startswith("the ") or _LONE_ADJECTIVE.match(bare)
    return f"the value of {'the ' if has_article else ''}{bare}"


def _says_where(first: str, last: str) -> bool:
    """Whether both have a setting of their own, as in "cars in 2019 and vans in 2020"."""
    ours, theirs = (re.findall(r" (in|for|during|among) (\d?)", side) for side in (first, last))
    return bool(ours) and (ours[-1][0], bool(ours[-1][1])) == (theirs[-1][0], bool(theirs[-1][1]))


def _ranked(phrase: str) -> list[str]:
    if few := _ALL_OF_A_FEW.fullmatch(phrase):
        middle = ["second largest"] if few[1].lower() == "three" else []
        return [value_name(f"{rank} {few[2]}") for rank in ("largest", *middle, "smallest")]
    found = _SEVERAL_RANKS.fullmatch(phrase)
    if not found:
        return []
    count, rank = _COUNTS[(found[1] or found[4]).lower()], (found[2] or found[3]).lower()
    rank = _RANK_SYNONYMS.get(rank, rank)
    ranks = [f"{ordinal}{rank}".replace(" first", "") for ordinal in _ORDINALS[:count]]
    noun = re.sub(r"ie\Z", "y", found[5] or "value")
    return [value_name(f"{each} {noun}") + (found[6] or "") for each in ranks]


def _yearly(phrase: str) -> list[str]:
    found = _YEARS.fullmatch(phrase)
    years = range(int(found[2]), int(found[3]) + 1) if found else ()
    return [value_name(f"{found[1]} in {year}") for year in years] if found else []
