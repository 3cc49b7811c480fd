"""What a question's wording says about where to look: a topic, the whole, or pages by name."""

import re
from collections.abc import Iterator, Mapping

from vlm_demo.documents.search.terms import ROMAN, STOP_WORDS, fold, terms, value_of

_LONGEST_QUESTION = 2000  # characters that are searched for; half from each end of a longer text
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|(?<=\?)\s+|\n+")
_ABOUT_THE_ANSWER = re.compile(
    r"(please |directly |just |only )*(answer|reply|respond|return|format|round|your answer"
    r"|the answer|(give|write|represent|express) (me )?(your|the) answer)\b",
    re.IGNORECASE,
)


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_SUMMARY = re.compile(
    r"\b(summar\w+|sum (it |this )?up|overview|gist|tl;?dr|recap|synopsis"
    r"|(main|key) (point|idea|finding|takeaway|topic|theme|conclusion)s?"
    r"|resum\w+|zusammen\w*|riassum\w+)|总结|總結|概括|摘要|概要|要約|まとめ"
)
_OVERVIEW = re.compile(
    rf"{_SUMMARY.pattern}|\b(outline|describe|about\W*$|what(?: i|')s (this|it)\b)"
)
_KINDS = """
    agreement article attachment book booklet brochure contract deck doc document essay file filing
    guide handbook lease letter manual memo novel paper pdf presentation proposal prospectus report
    slides story study text thesis transcript whitepaper
"""
_PARTS = """
    annex answer appendix chapter chart clause diagram exhibit figure graph list number page
    paragraph part passage reply result section sentence slide table topic
"""
_FORMS = """
    bullet detail brief short language line list markdown nutshell page paragraph point sentence
    style table term tone way word
    arabic chinese czech danish dutch english finnish french german greek hebrew hindi indonesian
    italian japanese korean norwegian polish portuguese romanian russian spanish swedish thai
    turkish ukrainian vietnamese francais deutsch espanol italiano
"""
_READERS = """
    adult audience beginner board boss child children client executive expert investor kid layman
    laymen manager old people public reader student team teenager
"""
_WORD = rf"(?!{_any_of(' '.join(sorted(STOP_WORDS)))}\b)[\w-]+"
_NAMING_WORD = rf"(?!{_any_of(_PARTS)}s?\b){_WORD}"
_UNTIL_A_TOPIC = r"(?: (?!(?:the|this|these|of|on|about|regarding|what|how)\b)[\w'’-]+)*"
_MANNER = re.compile(  # the style, the language or the audience
    rf"\b(?:(?:in the (?:style|form|voice) of|as if|as though|so that|for some(?:one|body)"
    rf"|like (?:i|we|you)(?:['’]\w+)?|(?:for|as) (?:an?|my|our))\b{_UNTIL_A_TOPIC}"
    rf"|(?:for|to) (?:an? |the |my )?(?:{_WORD} ){{0,3}}{_any_of(_READERS)}s?\b"
    rf"|(?:in|into|to|as|with|using|en|auf) (?:an? |about )?(?:(?:{_WORD}|than|to|or) ){{0,4}}"
    rf"{_any_of(_FORMS)}s?\b(?: or (?:less|fewer))?"
    r"|\d{1,4}[ -](?=bullet|point|sentence|word|line|paragraph))"
)
_NAMED_BY_KIND = rf"(?: {_NAMING_WORD}){{0,3}} {_any_of(_KINDS)}s?\b"
_THIS_DOCUMENT = re.compile(rf"\b(?:this|these){_NAMED_BY_KIND}")
# "This" points at what was attached, whatever it is called; "the" may point at a topic in it.
_WHAT_IS_SUMMARISED = re.compile(
    rf"\b(?:the|my|our){_NAMED_BY_KIND}|\b(?:this|these|attached)(?: {_NAMING_WORD}){{1,4}}"
)
_WHOLE_DOCUMENT = frozenset(
    terms(f"""{_KINDS}
    content whole entire attached everything brief briefly short quick few one two three four five
    bullet points sentences words paragraph lines write provide make need want plain simple english
    kind detailed concise thorough comprehensive full complete long general overall executive high
    level clear good simply formal technical non create generate prepare get let like list thanks
    d us keep
    ce le la el este esto documento dokument dieses das fasse questo il
    """)
)
_WHOLE_DOCUMENT_UNSPACED = re.compile(
    "请|請|一下|这|這|[个個份篇本]|文[档檔件章書]|报告|報告|内容|的|この|これ|資料|を|し?て|ください"
)
_CARRIES_ON = re.compile(
    r"^\W*(and|but|also|so|then|or|same|ok|okay|why\W*$|what about|how about|und|et|y)\b"
    r"|^那|呢\W*$|^では|は\W*$"
)
_PRONOUN = re.compile(r"\b(it|its|that|those|these|they|them|their|he|she|his|her|this(?=\W*$))\b")
_SMALL_TALK = frozenset(
    terms("""
    again answer continue detail elaborate else exactly explain go mean more no not now ok okay
    really repeat rephrase right same say shorter simpler sure thank thanks translate wrong yes
    und et y en im 那 呢 年 では は
    """)
)
_MOST_FOLLOW_UP_TERMS = 4

# Pages that are named outright: "page 12", "the last page", "Table 3".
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
_LABELLED = (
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


def subject(question: str) -> str:
    """The question without its instructions on the form of the answer."""
    if len(question) > _LONGEST_QUESTION:
        question = f"{question[: _LONGEST_QUESTION // 2]}\n{question[-_LONGEST_QUESTION // 2 :]}"
    first, *rest = _SENTENCE_BREAK.split(question.strip())
    kept = (s for s in rest if s.endswith("?") or not _ABOUT_THE_ANSWER.match(s))
    return " ".join([first, *kept])


def wants_summary(question: str) -> bool:
    return bool(_SUMMARY.search(fold(subject(question))))


def wants_overview(question: str) -> bool:
    """True of "Summarise this report", but not of "Summarise the pension plan"."""
    text = fold(subject(question))
    if not _OVERVIEW.search(text):
        return False
    document = _WHAT_IS_SUMMARISED if _SUMMARY.search(text) else _THIS_DOCUMENT
    # Full stops keep what is left from joining into a new phrase.
    rest = _SUMMARY.sub(".", _THIS_DOCUMENT.sub(".", text))
    for pattern in (_MANNER, document, _OVERVIEW, _WHOLE_DOCUMENT_UNSPACED):
        rest = pattern.sub(" . ", rest)
    return set(terms(rest)) <= _WHOLE_DOCUMENT


def topic_terms(question: str) -> set[str]:
    """The words that could name a new topic. A bare number, such as a year, does not."""
    plain = re.sub("^那么?|^では|呢|は(?=\\W*$)", " ", fold(subject(question)))
    return {term for term in terms(plain) if not term.isdigit()} - _SMALL_TALK


def refers_back(question: str) -> bool:
    return bool(_PRONOUN.search(fold(subject(question))))


def may_follow_up(question: str) -> bool:
    """Whether it leans on the question before, as "and in 2019?" does."""
    topic = topic_terms(question)
    leans = refers_back(question) or bool(_CARRIES_ON.search(fold(subject(question))))
    return not topic or (leans and len(topic) <= _MOST_FOLLOW_UP_TERMS)


def starts_afresh(question: str) -> bool:
    """Whether it names pages, or the whole document, whatever was asked before."""
    text = fold(question)
    patterns = (_PAGE_LIST, _NTH_PAGE, _SOME_PAGES, _NEXT_TO_LAST, _LAST, _COVER)
    if any(pattern.search(text) for pattern in patterns) or any(_labels(text)):
        return True
    # After an answer, "summarise that" means the answer and "summarise this" the document.
    return wants_overview(question) and question.lower().rstrip(".?! ").split()[-1:] != ["that"]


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
    for kind in _LABELLED:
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
