"""The pages that a question names outright: "page 12", "die letzte Seite", "表3"."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from vlm_demo.documents.search.terms import ROMAN, fold, value_of

_GLOSSARY = tomllib.loads(Path(__file__).with_name("glossary.toml").read_text(encoding="utf-8"))
_LETTER = "[a-z\u0430-\u044f]"
_MOST_SPELLED = 30
_LONGEST_RANGE = 50
_PAGES_A_LABEL = 2


def _any(entry: str, *languages: str) -> str:
    """A pattern for the glossary's words, with and without their accents."""
    listed = ", ".join(_GLOSSARY[each].get(entry, "") for each in languages or _GLOSSARY)
    forms = sorted({*listed.split(", "), *fold(listed).split(", ")} - {""}, key=len, reverse=True)
    words = "|".join(map(re.escape, forms)).replace(r"\*", f"{_LETTER}{{0,3}}")
    return rf"(?<!{_LETTER})(?:{words})(?!(?<={_LETTER}){_LETTER})"


_PAGE, _AND = _any("page"), rf"\s*(?:,?\s*{_any('and')}|[,&、])\s*"
_THROUGH = rf"\s*(?:[-–—~]|{_any('through')})\s*"
_NUMBER = rf"(?:\d{{1,4}}(?![\d#])|{ROMAN}(?<=[ivxl]))(?!{_LETTER})"
_LIST = rf"{_NUMBER}(?:(?:{_THROUGH}|{_AND}){_NUMBER}){{0,20}}"
_PAGE_LIST = re.compile(
    rf"{_any('page', *(_GLOSSARY.keys() - {'ja'}))}(?:\s+{_any('number')})?[\s#]*({_LIST})"
)
_ORDINAL = re.compile(r"(?<!\d)(\d{1,4})(?:\.|st|nd|rd|th|\.?[aoe]|-[\u0430-\u044f]{1,2}) ")
_COUNT = r"(?:(\d{1,2}) ?)?"
_NTH = re.compile(rf"(?<!\d){_COUNT}(?<!\d)(\d+)# {_COUNT}{_PAGE}")
_FROM_THE_END = re.compile(  # "the last two pages", "the second to last page"
    rf"(?:(\d+)#[ -](?:\w\w[ -])?|{_COUNT})(?:({_any('next-to-last')})|{_any('last')}) ?"
    rf"{_COUNT}{_PAGE}"
)
_ENCLOSED = re.compile(
    r"第\s*([\d\s〇一二三四五六七八九十到至和、.~-]+)([页頁章节節条])|(\d+)\s*(ページ)"
)

_KINDS = ("table", "figure", "chart", "exhibit", "chapter", "section", "appendix")
_JOINT = "[-.\u2010\u2011–]"
_ENDS = rf"(?![a-z\d]|\.\d|{_JOINT}\d{{1,3}}\b)"
_NUMBERED = rf"(?:(?:[a-z]|es){_JOINT}?)?\d{{1,3}}(?:{_JOINT}\d{{1,3}}){{0,3}}[a-z]?"  # 3, 3-2, S1
_NO_QUANTITY = rf"(?!,\d{{3}}\b|\s*[%$€£]|[ -]{_any('unit')})"  # "the figure 2 years ago"
_LABELS = (
    rf"(?:\s+#?|(?=\d))({_NUMBERED}|{ROMAN}(?<=[ivxl])|[a-h]){_ENDS}{_NO_QUANTITY}"
    rf"(?:(?:{_AND}|\s*[-–]\s*)({_NUMBERED}){_ENDS}{_NO_QUANTITY})?"
)
_OWN_LABEL = re.compile(rf"([^\W\d_]{{3,}}|[§条]) ?#?(\d{{1,3}}){_ENDS}{_NO_QUANTITY}")
_CONTENTS_ENTRY = re.compile(r"(?:\.\s?\.|\s\s)\s*\d+$")


def names_a_part(question: str) -> bool:
    text = _plain(question)
    patterns = (_PAGE_LIST, _NTH, _FROM_THE_END, _any("cover"), _any("back-cover"))
    return any(re.search(each, text) for each in patterns) or any(_labels(question))


def named_pages(
    question: str, page_count: int, texts: Mapping[int, str], printed: Mapping[int, str]
) -> list[int]:
    """Each thing named gets its likeliest page before any gets its second."""
    text = _plain(question)
    readings = [_pages_numbered(number, printed) for number in _page_numbers(text)]
    readings += _places(text, page_count, sorted(texts))
    for kind, label in _labels(question):
        readings += _label_or_range(kind, label, texts)
    readings += (_own_heading(word, int(n), texts) for word, n in _OWN_LABEL.findall(text))
    ranked = sorted(
        (rank, i, page) for i, each in enumerate(readings) for rank, page in enumerate(each)
    )
    return list(dict.fromkeys(page for _, _, page in ranked if 1 <= page <= page_count))


def missing_pages(question: str, page_count: int, printed: Mapping[int, str]) -> list[str]:
    """Page numbers in the question that the document has in neither sense."""
    return [
        number
        for number in _page_numbers(_plain(question))
        if number.isdecimal()
        and not any(1 <= page <= page_count for page in _pages_numbered(number, printed))
    ]


def _plain(question: str) -> str:
    """Folded, with numbers in digits and after their noun; "third" becomes 3#."""
    text = _noun_first(fold(question))
    for language in _GLOSSARY:
        if re.search(_any("page", language), text):
            text = _in_digits(text, language)
    return _ORDINAL.sub(lambda m: f"{m[1]}# " if re.match(_PAGE, text[m.end() :]) else m[0], text)


def _noun_first(text: str) -> str:
    """第三章 becomes 章 3."""

    def turned(match: re.Match[str]) -> str:
        noun = re.sub(_PAGE, "page", match[2] or match[4])
        return f" {noun} {_in_digits(match[1] or match[3], 'ja').strip()} "

    return _ENCLOSED.sub(turned, text)


def _in_digits(text: str, language: str) -> str:
    for spelled, digits in _spelled(language):
        text = spelled.sub(digits, text)
    return text


@cache
def _spelled(language: str) -> list[tuple[re.Pattern[str], str]]:
    from num2words import num2words

    numbers = range(_MOST_SPELLED, 0, -1)
    words = {fold(num2words(n, lang=language)): str(n) for n in numbers}
    for n in numbers:  # with any ending, for its gender and case
        stem = fold(num2words(n, lang=language, to="ordinal")).rstrip("eoиоый")
        words[f"{stem}{_LETTER}{{0,3}}"] = f"{n}#"
    return [(re.compile(f"(?<!{_LETTER}){w}(?!{_LETTER})"), n) for w, n in words.items()]


def _page_numbers(text: str) -> Iterator[str]:
    for match in _PAGE_LIST.finditer(text):
        if match[1] == "i" and re.match(r"\s+[a-z]|['’]", text[match.end() :]):
            continue  # "the page I need"
        listed = rf"(?<![a-z\d])({_NUMBER})(?:{_THROUGH}({_NUMBER}))?"
        for first, last in re.findall(listed, match[1]):
            if first.isdecimal() and last.isdecimal() and int(first) < int(last):
                yield from map(str, range(int(first), int(last) + 1)[:_LONGEST_RANGE])
            else:
                yield from filter(None, (first, last))


def _pages_numbered(number: str, printed: Mapping[int, str]) -> list[int]:
    """The page that shows this number, then the page at this place in the file."""
    showing = sorted(page for page, shown in printed.items() if shown.lower() == number)
    place = [int(number)] if number.isdecimal() else []
    return [*showing[:1], *place]


def _places(text: str, page_count: int, not_blank: list[int]) -> Iterator[list[int]]:
    for before, nth, after in _NTH.findall(text):
        count = int(before or after or 1) if nth == "1" else 1
        for place in range(int(nth), int(nth) + count):
            yield [place, *not_blank[place - 1 : place]]  # people may not count blank pages
    for nth, before, next_to_last, after in _FROM_THE_END.findall(text):
        last = page_count + 1 - int(nth or 1) - bool(next_to_last)
        yield from ([last - step] for step in range(int(before or after or 1)))
    for entry, page in (("cover", 1), ("back-cover", page_count)):
        if re.search(_any(entry), text):
            yield [page]


def _labels(question: str) -> Iterator[tuple[str, str]]:
    text = _noun_first(fold(question))
    for kind in _KINDS:
        for match in re.finditer(_any(kind) + _LABELS, text):
            # In "is the table a summary?", a small letter before a word is no label.
            is_a_word = len(match[1]) == 1 and f" {match[1].upper()}" not in question
            if not (is_a_word and match[1].isalpha() and text[match.end() :].startswith(" ")):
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
    pattern = rf"(?i:{_any(kind)}[\s.]*(?:{_spellings(label)}){_ENDS})"
    if kind in ("section", "chapter") and "." in label:
        pattern += rf"|^{re.escape(label)}\.?\s+(?=[^\W\d])"  # a heading with its number alone
    return _best_mentions(pattern, texts)[1][:_PAGES_A_LABEL]


def _own_heading(word: str, number: int, texts: Mapping[int, str]) -> list[int]:
    """Such as "Note 7", if the document heads one page with it and another with 6 or 8."""

    def headed(n: int) -> list[int]:
        rank, pages = _best_mentions(rf"(?i:{re.escape(word)}\s*#?{n}{_ENDS})", texts)
        return pages if rank == 0 and len(pages) <= _PAGES_A_LABEL else []

    pages = [] if re.fullmatch(_PAGE, word) else headed(number)
    neighbours = (headed(number + step) for step in (1, -1) if pages)
    return pages if any(each and set(each).isdisjoint(pages) for each in neighbours) else []


def _best_mentions(pattern: str, texts: Mapping[int, str]) -> tuple[int, list[int]]:
    """A caption or heading beats a sentence that starts alike, a mention and a list of contents."""
    name = re.compile(pattern)
    ranked = {
        (_rank(match), page)
        for page, text in texts.items()
        for line in text.splitlines()
        if (match := name.search(_noun_first(line).strip() if "第" in line else line))
    }
    best = min(ranked, default=(0, 0))[0]
    return best, sorted(page for rank, page in ranked if rank == best)


def _rank(match: re.Match[str]) -> int:
    before, after = match.string[: match.start()], match.string[match.end() :]
    if _CONTENTS_ENTRY.search(after):
        return 3
    if before.strip() and not before.endswith("  "):
        return 2
    return 1 if re.match(rf",|\)| {_LETTER}", after) else 0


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
