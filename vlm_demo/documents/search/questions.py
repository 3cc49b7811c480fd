"""What a question's wording says about where to look."""

import re

from vlm_demo.documents.search.terms import fold, terms

_LONGEST_QUESTION = 2000  # characters that are searched for; half from each end of a longer text
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|(?<=\?)\s+|\n+")
_ABOUT_THE_ANSWER = re.compile(
    r"(please |directly |just |only )*(answer|reply|respond|return|format|round|your answer"
    r"|the answer|(give|write|represent|express) (me )?(your|the) answer)\b",
    re.IGNORECASE,
)
_OVERVIEW = re.compile(
    r"\b(summar\w+|sum (it |this )?up|overview|outline|gist|tl;?dr|recap|describe|about\W*$"
    r"|(main|key) (point|idea|finding|takeaway|topic|theme)s?|what(?: i|')s (this|it)\b"
    r"|resum\w+|zusammen\w*|riassum\w+)|总结|總結|概括|摘要|概要|要約|まとめ"
)
_WHOLE_DOCUMENT = frozenset(
    terms("""
    document doc pdf file report paper book manual deck slides presentation article text content
    whole entire attached everything brief briefly short quick few one two three four five bullet
    points sentences words paragraph lines write provide make need want plain simple english kind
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


def wants_overview(question: str) -> bool:
    """True of "Summarise this report", but not of "Summarise the pension plan"."""
    rest, cues = _OVERVIEW.subn(" ", fold(subject(question)))
    rest = re.sub(r"\b\d{1,3} (?=bullet|point|sentence|word|line|paragraph)", "", rest)
    return bool(cues) and set(terms(_WHOLE_DOCUMENT_UNSPACED.sub(" ", rest))) <= _WHOLE_DOCUMENT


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
