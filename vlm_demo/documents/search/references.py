"""Pages that a question names outright: "page 12", "the last page", "Table 3"."""

import re
from collections.abc import Iterator, Mapping

from vlm_demo.documents.search.numbering import ROMAN, value_of
from vlm_demo.documents.search.terms import STOP_WORDS, fold

_CARDINALS = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty"""
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
_SPELLED = {
    word: str(number)
    for words in (_CARDINALS, _ORDINALS)
    for number, word in enumerate(words.split(), 1)
}
_NUMBER = rf"(?:\d{{1,4}}|{'|'.join(_CARDINALS.split())}|{ROMAN}(?<=[ivxl]))\b"
_THROUGH = r"\s*(?:[-–—]|to\b|through\b)\s*"
_LIST = rf"{_NUMBER}(?:(?:{_THROUGH}|\s*(?:,\s*and|,|and|or|&)\s*){_NUMBER}){{0,20}}"
_PAGE_LIST = re.compile(
    rf"\b(?:(?:pages?|slides?|seiten?|paginas?)(?:\s+(?:number|no\.?))?[\s#]+"
    rf"|(?:page|pp?\.|pg\.?) ?(?=\d))({_LIST})"
    r"|第\s*(\d{1,4})\s*[页頁]|(\d{1,4})\s*ページ"
)
_NTH_PAGE = re.compile(
    rf"\b(?:({'|'.join(_ORDINALS.split())})|(\d{{1,4}})(?:st|nd|rd|th)) (?:page|slide)\b"
)
_SOME_PAGES = re.compile(rf"\b(first|last|final) ({_NUMBER}) (?:pages|slides)\b")
_NEXT_TO_LAST = re.compile(r"\b(?:(?:second|next)[ -](?:to[ -])?last|penultimate) (?:page|slide)\b")
_LAST = re.compile(
    r"\b(?:(?:last|final) (?:page|slide)|back cover)\b|最[后後][一の]?(?:[页頁]|ページ)"
)
# Before a noun, as in "cover crops" or "the cover letter", the word means something else.
_ENDS_A_PHRASE = (
    rf"(?![ -]+(?!(?:{'|'.join(sorted(STOP_WORDS))}|[a-z]{{3,}}(?:ed|ing)"
    r"|(?:say|show|image|photo|picture)s?)\b)[a-z])"
)
_COVER = re.compile(
    r"\b(?:(?:cover|title|front) (?:page|slide)|front cover)\b|封面|表紙"
    rf"|\b(?:on|from) (?:the )?cover\b{_ENDS_A_PHRASE}"
)
_KINDS = (
    "tab(?:le|\\.)?|表",
    "fig(?:ure|\\.)?|图|圖|図",
    *("chart", "exhibit", "appendix", "annex", "chapter", "section", "unit", "algorithm"),
)
_JOINT = "[-.\u2010\u2011–]"
_LABEL_ENDS = rf"(?![a-z\d]|\.\d|{_JOINT}\d{{1,3}}\b)"
_NUMBERED = rf"(?:(?:[a-z]|es){_JOINT}?)?\d{{1,3}}(?:{_JOINT}\d{{1,3}}){{0,3}}[a-z]?"  # 3, 3-2, S1
_NOT_A_QUANTITY = (  # "the figure 2 years ago"
    r"(?!,\d{3}\b|\s*[%$€£]|[ -](?:(?:year|quarter|month|week|day|hour|minute|decade|dollar|euro"
    r"|pound|cent|thousand|[mb]illion)s?|per ?cent)\b)"
)
_LABEL = rf"(?:{_NUMBERED}|{ROMAN}(?<=[ivxl])|[a-h]){_LABEL_ENDS}{_NOT_A_QUANTITY}"
_NEXT_LABEL = rf"\s*(?:,\s*and|,|and|&|[-–])\s*({_NUMBERED}){_LABEL_ENDS}{_NOT_A_QUANTITY}"
_CONTENTS_ENTRY = re.compile(r"(?:\.\s?\.|\s\s)\s*\d+$")
_LONGEST_RANGE = 50
_PAGES_A_LABEL = 2


def names_pages(question: str) -> bool:
    text = fold(question)
    patterns = (_PAGE_LIST, _NTH_PAGE, _SOME_PAGES, _NEXT_TO_LAST, _LAST, _COVER)
    return any(pattern.search(text) for pattern in patterns) or any(_labels(text))


def named_pages(
    question: str, page_count: int, texts: Mapping[int, str], printed: Mapping[int, str]
) -> list[int]:
    """Each thing named gets its likeliest page before any gets its second."""
    text = fold(question)
    readings = [_pages_numbered(number, printed) for number in _page_numbers(text)]
    readings += [_nth_page(int(n or _SPELLED[word]), texts) for word, n in _NTH_PAGE.findall(text)]
    readings += [[page] for page in _places(text, page_count)]
    for kind, label in _labels(text):
        readings += _label_or_range(kind, label, texts)
    ranked = sorted(
        (rank, i, page) for i, each in enumerate(readings) for rank, page in enumerate(each)
    )
    return list(dict.fromkeys(page for _, _, page in ranked if 1 <= page <= page_count))


def missing_pages(question: str, page_count: int, printed: Mapping[int, str]) -> list[str]:
    """Page numbers in the question that the document has in neither sense."""
    return [
        number
        for number in _page_numbers(fold(question))
        if number.isdecimal()
        and not any(1 <= page <= page_count for page in _pages_numbered(number, printed))
    ]


def _page_numbers(text: str) -> Iterator[str]:
    for match in _PAGE_LIST.finditer(text):
        if match[1] == "i" and re.match(r"\s+[a-z]|['’]", text[match.end() :]):
            continue  # "the page I need"
        listed = match[1] or match[2] or match[3]
        for first, last in re.findall(rf"\b({_NUMBER})(?:{_THROUGH}({_NUMBER}))?", listed):
            first, last = _SPELLED.get(first, first), _SPELLED.get(last, last)
            if first.isdecimal() and last.isdecimal() and int(first) < int(last):
                yield from map(str, range(int(first), int(last) + 1)[:_LONGEST_RANGE])
            else:
                yield from filter(None, (first, last))


def _pages_numbered(number: str, printed: Mapping[int, str]) -> list[int]:
    """The page that shows this number, then the page at this place in the file."""
    showing = sorted(page for page, shown in printed.items() if shown.lower() == number)
    place = [int(number)] if number.isdecimal() else []
    return [*showing[:1], *place]


def _nth_page(place: int, texts: Mapping[int, str]) -> list[int]:
    """People may not count blank pages."""
    return [place, *sorted(texts)[place - 1 : place]]


def _places(text: str, page_count: int) -> Iterator[int]:
    for end, number in _SOME_PAGES.findall(text):
        count = min(value_of(_SPELLED.get(number, number)), _LONGEST_RANGE)
        yield from (1 + step if end == "first" else page_count - step for step in range(count))
    if _NEXT_TO_LAST.search(text):
        yield page_count - 1
    elif _LAST.search(text):
        yield page_count
    if _COVER.search(text):
        yield 1


def _labels(text: str) -> Iterator[tuple[str, str]]:
    for kind in _KINDS:
        pattern = rf"(?<![a-z])(?:{kind})s?(?:\s+|(?=\d))({_LABEL})(?:{_NEXT_LABEL})?"
        for match in re.finditer(pattern, text):
            is_a_word = match[1] in ("a", "i") and kind not in ("appendix", "annex")
            if not (
                is_a_word and re.match(r" (?!show|say|list|of\b|in\b)[a-z]", text[match.end() :])
            ):
                yield from ((kind, label) for label in match.groups() if label)


def _label_or_range(kind: str, label: str, texts: Mapping[int, str]) -> list[list[int]]:
    """In a question, 3-5 is one label if the document has it, and otherwise a range."""
    pages = _pages_labelled(kind, label, texts)
    ends = re.fullmatch(r"([a-z]?)(\d+)[-–](\d+)", label)
    if pages or not ends:
        return [pages]
    numbers = range(int(ends[2]), int(ends[3]) + 1)[:_LONGEST_RANGE]
    return [_pages_labelled(kind, f"{ends[1]}{number}", texts) for number in numbers]


def _pages_labelled(kind: str, label: str, texts: Mapping[int, str]) -> list[int]:
    """A caption or heading beats a sentence that starts alike, a mention and a list of contents."""
    name = re.compile(
        rf"(?<![a-z])(?:{kind})\s*(?:{_spellings(label)}){_LABEL_ENDS}", re.IGNORECASE
    )
    numbered_heading = re.compile(rf"{re.escape(label)}\.?\s+(?=[A-Z])")
    is_heading = kind in ("section", "chapter") and "." in label
    ranked = []
    for page, text in texts.items():
        ranks = [
            _rank(line, match)
            for line in text.splitlines()
            if (match := name.search(line) or (is_heading and numbered_heading.match(line)))
        ]
        if ranks:
            ranked.append((min(ranks), page))
    best = min(ranked, default=(0, 0))[0]
    return [page for rank, page in sorted(ranked) if rank == best][:_PAGES_A_LABEL]


def _rank(line: str, match: re.Match[str]) -> int:
    if _CONTENTS_ENTRY.search(line[match.end() :]):
        return 3
    if line[: match.start()].strip() and not line[: match.start()].endswith("  "):
        return 2
    return 1 if re.match(r",|\)| [a-z]", line[match.end() :]) else 0


def _spellings(label: str) -> str:
    """Table 2 may be printed as Table II, and Figure 3b is a part of Figure 3."""
    label = re.sub(r"(?<=\d)[a-z]$", "", label)
    if re.fullmatch(ROMAN, label):
        return f"{label}|{value_of(label)}"
    if label.isdecimal() and 0 < int(label) < 40:
        tens, units = divmod(int(label), 10)
        roman = "x" * tens + ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")[units]
        return f"{label}|{roman}"
    parts = re.findall(r"[a-z]+|\d+", label)  # 3-2 may be printed as 3.2, and S1 as S-1
    joined = (part + (_JOINT if part.isdecimal() else f"{_JOINT}?") for part in parts[:-1])
    return "".join(joined) + parts[-1]
