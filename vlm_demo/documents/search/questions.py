"""What a question's wording says about where to look."""

import re

from vlm_demo.documents.search.terms import STOP_WORDS, fold, terms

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
