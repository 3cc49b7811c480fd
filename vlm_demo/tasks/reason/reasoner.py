"""Writing a chain: freely for a capable model, or with each step started for a small one."""

import time
from collections.abc import Generator, Iterator, Sequence
from itertools import dropwhile

from vlm_demo.core.events import Done, Text
from vlm_demo.tasks.reason.calculation import (
    Calculation,
    calculation_in,
    is_open,
    number_in,
    reading_step,
)
from vlm_demo.tasks.reason.chain import Chain, Step, format_chain, parse_chain
from vlm_demo.tasks.reason.model_calls import Brief, ModelCalls
from vlm_demo.tasks.reason.prompts import (
    ASK_FOR_A_SENTENCE,
    ASK_FOR_STEPS,
    ASK_TO_GO_ON,
    CONCLUDE,
    GUIDED_CONCLUSION,
    GUIDED_QUESTION,
    GUIDED_STEPS,
    GUIDED_VERDICT,
    READ,
)
from vlm_demo.tasks.reply import ChatEvent

ChainEvent = ChatEvent | Chain  # each Chain is the whole of it so far

_STEP_TOKENS = 72
_PRINTED = 0.8  # a guessed result is far less probable than this
_LEGIBLE = 0.5
_PARSE_EVERY_S = 0.1  # parsing starts from the top each time


def guided_chain(calls: ModelCalls, kept: Sequence[Step] = ()) -> Iterator[ChainEvent]:
    calculation = calculation_in(calls.question.text)
    chain = (yield from _calculated(calls, calculation, kept)) if calculation else None
    if chain:
        yield chain
    else:
        yield Chain(tuple(kept), "")  # takes back any readings that came to nothing
        yield from _in_prose(calls, kept)
    yield calls.done()


def _calculated(
    calls: ModelCalls, calculation: Calculation, kept: Sequence[Step]
) -> Generator[ChainEvent, None, Chain | None]:
    """A small model reads one value well and cannot do sums, so it reads and we calculate."""
    if any(step.title not in calculation.readings for step in kept):
        return calculation.finish(kept) if calculation.result_of(Chain(tuple(kept), "")) else None
    if not (kept or calculation.compares):
        # "The difference" may want words, and "the total of oil and gas" may be printed as it is.
        glance = yield from calls.brief()
        if number_in(glance.text) is None or glance.is_likelier_than(_PRINTED):
            return None
    steps, values = list(kept), []
    for title, name in calculation.readings.items():
        if any(step.title == title for step in kept):
            continue
        value = yield from calls.brief(f"What is {name}?")
        if number_in(value.text) is None:
            return None
        values.append(value)
        steps.append(reading_step(title, name, value.text))
        yield Text(f"{format_chain(steps[-1:])}\n")
        yield Chain(tuple(steps), "")
    return calculation.finish(steps) if kept or _were_read(values, calculation) else None


def _were_read(values: Sequence[Brief], calculation: Calculation) -> bool:
    """Asked for the value of a cat and of a dog, a model still gives numbers."""
    if len(values) > 1 and len({number_in(value.text) for value in values}) == 1:
        return False
    is_legible = any(v.probability is None or v.is_likelier_than(_LEGIBLE) for v in values)
    return is_legible or not calculation.compares


def _in_prose(calls: ModelCalls, kept: Sequence[Step]) -> Iterator[ChainEvent]:
    steps, titles = list(kept), _titles_after(kept)
    wants_prose = is_open(calls.question.text)
    for title in titles:
        if title == CONCLUDE and not wants_prose:
            break  # left to go on from "Therefore,", it invents a further fact
        content = GUIDED_STEPS[title]
        prompt, start = GUIDED_QUESTION, f"{as_own_words(steps)}\n{content}".lstrip()
        if title == READ and not wants_prose:
            # With its own description before it, it goes on describing and forgets the question.
            prompt, start = ASK_FOR_A_SENTENCE, start if kept else content
        for event in calls.passage(prompt, start, _STEP_TOKENS, 2 if wants_prose else 1):
            yield event
            if isinstance(event, Text):
                content += event.text
                yield Chain((*steps, Step(title, content.strip())), "")
        if content != GUIDED_STEPS[title]:
            steps.append(Step(title, content.strip()))
    if not wants_prose:
        answer = yield from calls.brief(start=GUIDED_VERDICT.format(notes=as_own_words(steps)))
        if answer.text and CONCLUDE in titles:
            steps.append(Step(CONCLUDE, GUIDED_CONCLUSION.format(answer=answer.text)))
        yield Chain(tuple(steps), answer.text)


def as_own_words(steps: Sequence[Step]) -> str:
    """Without our titles, which a small model may take for part of the picture."""
    ours = (Step("", step.content) if step.title in GUIDED_STEPS else step for step in steps)
    return "\n".join(format_chain([step]) for step in ours)


def _titles_after(kept: Sequence[Step]) -> Sequence[str]:
    titles = list(GUIDED_STEPS)
    if not kept:
        return titles
    if kept[-1].title in titles:
        return titles[titles.index(kept[-1].title) + 1 :]
    return titles[-1:]  # a chain from elsewhere only needs concluding


def _lines(steps: Sequence[Step]) -> str:
    return f"{format_chain(steps)}\n" if steps else ""


def free_chain(
    calls: ModelCalls, template: str | None, kept: Sequence[Step] = (), opening: str = ""
) -> Generator[ChainEvent, None, None]:
    """`opening` is the tag, such as <thoughts>, with which the model began the kept steps."""
    numbered = template is None
    lines = [f"{n}. {format_chain([step])}" for n, step in enumerate(kept, 1)]
    earlier = "".join(f"{line}\n" for line in lines) if numbered else _lines(kept)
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
