"""Writing a chain: freely for a capable model, or as readings and a formula for a small one."""

import re
import time
from collections.abc import Generator, Iterator, Sequence
from itertools import dropwhile

from vlm_demo.core.events import Done, Text
from vlm_demo.documents.values import Value
from vlm_demo.tasks.reason import prompts
from vlm_demo.tasks.reason.agreement import same_answer
from vlm_demo.tasks.reason.chain import Chain, Step, format_chain, parse_chain
from vlm_demo.tasks.reason.formula import reading_step, worked
from vlm_demo.tasks.reason.model_calls import ModelCalls, Said
from vlm_demo.tasks.reason.outline import VOCABULARY, Mention, Outline, outline
from vlm_demo.tasks.reason.prompts import ASK_FOR_STEPS, ASK_TO_GO_ON, CONCLUDE, GUIDED_STEPS
from vlm_demo.tasks.reply import ChatEvent

ChainEvent = ChatEvent | Chain  # each Chain is the whole of it so far

_EXAMPLES: dict[str, str] = VOCABULARY["examples"]
_SYMBOL = re.compile("[a-z]+|[-/<>]|==")
_SYMBOLS = {  # of each word that has an example to itself
    key.strip("AB "): _SYMBOL.findall(formula)[0] for key, formula in _EXAMPLES.items()
}
_STEP_TOKENS = 64
_LONGEST_QUESTION = 300  # a longer one has conditions that an outline would miss
_MOST_READINGS = 6
SURE = 0.7  # a guess is far less probable than this
_LIKELY = 0.2
_PARSE_EVERY_S = 0.1  # parsing starts from the top each time


def guided_chain(calls: ModelCalls, kept: Sequence[Step] = ()) -> Iterator[ChainEvent]:
    said = yield from understood(calls)
    glance = yield from calls.brief()
    chain = yield from calculated(calls, said, glance, kept)
    chain = chain or (yield from _in_prose(calls, kept, is_open(said)))
    yield from (Text(format_chain(chain.steps)), chain, calls.done())


def understood(calls: ModelCalls) -> Generator[ChatEvent, None, list[Mention]]:
    """What the question mentions. A second line says how to answer, and more list choices."""
    yield from calls.read()
    yield from calls.chat.planner.documents.matcher.load(reranker=False)
    question, *more = calls.question.text.strip().split("\n")
    said = [] if more[1:] or len(question) > _LONGEST_QUESTION else calls.mentions(question)
    return [Mention("other") if more and each.name == "explain" else each for each in said]


def is_open(said: Sequence[Mention]) -> bool:
    return Mention("explain") in said


def calculated(
    calls: ModelCalls, said: Sequence[Mention], glance: Said, kept: Sequence[Step] = ()
) -> Generator[ChatEvent, None, Chain | None]:
    """The values that the question names and what follows from them, or None when unsure."""
    found = outline(said, calls.values)
    if not found or not all(step.title.startswith("Value ") for step in kept[:-1] or kept):
        return None
    formula = yield from _formula(calls, found, glance)
    values = [value for _, group in found.operands.values() for value in group]
    unprinted = sum(value.number is None for value in values)
    if not formula or unprinted > (_MOST_READINGS if len(values) > 1 else 0):
        return None
    steps = {step.title: step for step in kept}
    for letter, (how, group) in found.operands.items():
        lines = []
        for value in group:
            text = value.text or (yield from reread(calls, value)).text
            lines.append(f"{', '.join(value.names) or 'Given'}: {text}")
        step = reading_step(letter, how, lines)
        steps.setdefault(step.title, step)
    chain, says_yes_or_no = worked(list(steps.values()), formula), glance.text in ("Yes", "No")
    is_alike = chain and says_yes_or_no == (chain.answer in ("Yes", "No"))
    return chain if is_alike or not (says_yes_or_no or glance.number) else None


def reread(calls: ModelCalls, value: Value) -> Generator[ChatEvent, None, Said]:
    return calls.brief(prompts.ASK_FOR_A_VALUE.format(" in ".join(value.names[::-1])))


def _formula(calls: ModelCalls, found: Outline, glance: Said) -> Generator[ChatEvent, None, str]:
    """The model writes it from the outline, unless that is an example or has no operation."""
    words, operands = found
    (how, (first, *more)), *others = operands.values()
    if VOCABULARY["operations"].keys().isdisjoint(words):
        names = [name for value in calls.values for name in value.names]
        if others or more or how.startswith(("first", "last", "middle")):
            return ""  # "first" may be any word of the question, and nothing relates two values
        if "which" in words or any(same_answer(glance.text, name) for name in names):
            return "name(A)" if how and not first.series else ""
        # A likely answer in words, or a sure number that OCR lacks, shows that we missed something.
        is_new = glance.number not in [value.number for value in calls.values if value.text]
        least = _LIKELY if glance.number is None else SURE
        return "" if is_new and glance.probability > least else "A"
    # A total or an average may be printed as it is, but not that of the two smallest.
    may_be_printed = words[0] in ("sum", "average") and (not how or how.startswith("all"))
    if not others and (not more or (may_be_printed and glance.probability > SURE)):
        return ""
    if not {"more", "less"} & {*words}:
        words = [word for word in words if word not in ("which", "how much", "count")]
    if sum(len(word) > 1 for word in words) == 1 and words[1] not in ("more", "less", "equal"):
        words = sorted(words, key=len, reverse=True)  # languages differ in where they put it
    return _EXAMPLES.get(" ".join(words)) or (yield from _written(calls, words))


def _written(calls: ModelCalls, words: list[str]) -> Generator[ChatEvent, None, str]:
    """The grammar has the outline's letters and operations in order. The model groups them."""
    grammar, comma = "", r"\)?(?:, | / )" if "ratio" in words else r"\)?, "
    for word in words:
        symbol = _SYMBOLS.get(word, "")
        if len(word) == 1 or symbol.isalpha():
            grammar += comma if grammar[-1:].isupper() else ""
            grammar += rf"{symbol}\(" if symbol else word
        elif symbol and grammar[-1:].isupper():
            grammar += rf"\){{0,2}} {symbol} "
    start = "".join(f"{key} => {each}\n" for key, each in _EXAMPLES.items()) + " ".join(words)
    # The start of an answer must match too.
    regex = rf"(?:.*\n){{{len(_EXAMPLES)}}}[a-zA-F ]+=> {grammar}\){{0,2}}\n"
    said = yield from calls.passage(prompts.ASK_FOR_A_FORMULA, f"{start} =>", 40, 1, regex)
    needed = sum(word in VOCABULARY["operations"] for word in words)
    return said.text if len(_SYMBOL.findall(said.text)) == needed else ""


def _in_prose(
    calls: ModelCalls, kept: Sequence[Step], wants_prose: bool
) -> Generator[ChainEvent, None, Chain]:
    steps, titles = list(kept), list(GUIDED_STEPS)
    if kept:  # a chain from elsewhere only needs concluding
        titles = titles[titles.index(kept[-1].title) + 1 if kept[-1].title in titles else -1 :]
    for title in titles if wants_prose else titles[:-1]:
        lead = GUIDED_STEPS[title]
        # With its own description before it, it goes on describing and forgets the question.
        is_apart = title == prompts.READ and not (wants_prose or kept)
        prompt = prompts.ASK_FOR_A_SENTENCE if is_apart else prompts.GUIDED_QUESTION
        start = lead if is_apart else f"{as_own_words(steps)}\n{lead}".lstrip()
        said = yield from calls.passage(prompt, start, _STEP_TOKENS, 1 + wants_prose)
        steps += [Step(title, f"{lead} {said.text}.".replace("….", "…"))] * bool(said.text)
        yield Chain(tuple(steps), "")
    if wants_prose:
        return Chain(tuple(steps), "")
    answer = (yield from calls.brief(start=f"{as_own_words(steps)}\nAnswer:")).text
    steps += [Step(CONCLUDE, prompts.GUIDED_CONCLUSION.format(answer))] * bool(answer and titles)
    return Chain(tuple(steps), answer)


def as_own_words(steps: Sequence[Step]) -> str:
    """Without our titles, which a small model may take for part of the picture."""
    return "\n".join(s.content if s.title in GUIDED_STEPS else format_chain([s]) for s in steps)


def free_chain(
    calls: ModelCalls, template: str | None, kept: Sequence[Step] = (), opening: str = ""
) -> Generator[ChainEvent, None, None]:
    """`opening` is the tag, such as <thoughts>, with which the model began the kept steps."""
    numbered = template is None
    lines = [f"{n}. {format_chain([step])}" for n, step in enumerate(kept, 1)]
    earlier = "".join(f"{line}\n" for line in lines) if numbered else f"{format_chain(kept)}\n"
    prompt, written = template or ASK_FOR_STEPS, ""
    if not kept:
        events = calls.reply(prompt)
    elif calls.continues:
        cue = f"{len(kept) + 1}." if numbered else ""
        written = opening + cue
        events = calls.reply(prompt, start=f"{opening}{earlier}{cue}")
    else:
        events = calls.reply(prompt + ASK_TO_GO_ON, earlier)

    def so_far() -> Chain:
        new = parse_chain(written)
        return Chain((*kept, *dropwhile(kept.__contains__, new.steps)), new.answer)

    parsed_at = 0.0
    try:
        for event in events:
            written += event.text if isinstance(event, Text) else ""
            if isinstance(event, Done) or time.monotonic() - parsed_at > _PARSE_EVERY_S:
                parsed_at = time.monotonic()
                yield so_far()
            yield event
    except Exception:
        yield so_far()  # a failure must not cost the last few words
        raise
