"""Summarising chains: the final answer first, then the reason for it."""

import re
from collections.abc import Iterator, Sequence

from vlm_demo.core.errors import TooLongError
from vlm_demo.core.events import Text
from vlm_demo.tasks.reasoning.agreement import same_answer, tally
from vlm_demo.tasks.reasoning.arithmetic import check_arithmetic
from vlm_demo.tasks.reasoning.chain import Chain, Step, format_chain
from vlm_demo.tasks.reasoning.prompts import (
    ASK_BRIEFLY,
    ASK_FOR_SUMMARY,
    GUIDED_OPEN_VERDICT,
    GUIDED_QUESTION,
    GUIDED_REASON,
    GUIDED_VERDICT,
)
from vlm_demo.tasks.reasoning.question import calculation_in, is_open
from vlm_demo.tasks.reasoning.speaker import Brief, Speaker
from vlm_demo.tasks.reply import ChatEvent

_SURE = 0.5  # likelier than all other answers together
_FLAG = re.compile(r" is (?P<right>.+), not (?P<wrong>.+)\.\Z")
_OPEN_TOKENS = 96
_REASON_TOKENS = 64


def summarise(
    speaker: Speaker, chains: Sequence[Chain], template: str | None, guided: bool, by_hand: bool
) -> Iterator[ChatEvent]:
    """`by_hand` says that a person supplied or changed a chain."""
    notes = write_notes(chains, speaker.question.text)
    try:
        if guided and template is None:
            yield from _guided(speaker, chains, notes, by_hand)
            yield speaker.done()
        else:
            yield from speaker.reply(template or ASK_FOR_SUMMARY, notes)
    except TooLongError as error:
        what = "The chain" if len(chains) == 1 else f"The {len(chains)} chains"
        raise TooLongError(
            f"{what} ({len(notes):,} characters) will not fit beside the pictures in the context"
            f" of {speaker.model}: shorten or delete steps, or lower the detail."
        ) from error


def _guided(
    speaker: Speaker, chains: Sequence[Chain], notes: str, by_hand: bool
) -> Iterator[ChatEvent]:
    if is_open(speaker.question.text):
        start = GUIDED_OPEN_VERDICT.format(notes=notes)
        yield from speaker.passage(GUIDED_QUESTION, start, _OPEN_TOKENS, 2)
        return
    if calculated := _calculated(chains, speaker.question.text):
        working = " ".join(step.content for step in calculated.steps)
        yield Text(f"{calculated.answer}\n\n{working}")
        return
    start = GUIDED_VERDICT.format(notes=notes)
    # Alone, a small model is usually right when it is sure, and its own prose then only misleads.
    own = None if by_hand else (yield from speaker.brief())
    drawn = yield from speaker.brief(start=start)
    if speaker.cancellation.cancelled:
        return
    if own and own.text and _overrules(own, drawn, speaker.question.text):
        led = f'The chain points to "{drawn.text}"' if drawn.text else "The chain gives no answer"
        yield Text(f"{own.text}\n\n{led}, but this is the surer reading of the picture.")
    elif corrected := _corrected(drawn.text, chains):
        yield Text(corrected)
    elif drawn.text:
        is_confirmed = own and same_answer(own.text, drawn.text, speaker.question.text)
        answer = own.text if own and is_confirmed else drawn.text
        yield Text(answer)
        yield from _explained(speaker, f"{start} {answer}.")


def _calculated(chains: Sequence[Chain], question: str) -> Chain | None:
    """If we did the sums of every chain, one with the commonest result."""
    calculation = calculation_in(question)
    results = [calculation.result_of(chain) if calculation else "" for chain in chains]
    if not all(results):
        return None
    result = max(results, key=results.count)
    return Chain(chains[results.index(result)].steps, result)


def _overrules(own: Brief, drawn: Brief, question: str) -> bool:
    if not drawn.text:
        return True
    if same_answer(own.text, drawn.text, question):
        return False
    return own.is_likelier_than(min(_SURE, drawn.probability or 0))


def _corrected(answer: str, chains: Sequence[Chain]) -> str:
    """The right result and why, if the answer is the wrong result of a flagged sum."""
    for flag in (flag for chain in chains for flag in _flags(chain)):
        found = _FLAG.search(flag)
        if found and same_answer(answer, found["wrong"]):
            return f"{found['right']}\n\nThe chain has a slip in its arithmetic: {flag}"
    return ""


def _explained(speaker: Speaker, verdict: str) -> Iterator[ChatEvent]:
    lead_in = f"\n\n{GUIDED_REASON}"
    for event in speaker.passage(ASK_BRIEFLY, f"{verdict} {GUIDED_REASON}", _REASON_TOKENS, 1):
        if isinstance(event, Text):  # shown only once the model has words to follow it
            event, lead_in = Text(lead_in + event.text), ""
        yield event


def write_notes(chains: Sequence[Chain], question: str) -> str:
    """The chains as the summariser reads them, with wrong sums pointed out."""
    if len(chains) == 1:
        return _one_chain(chains[0])
    attempts = [f"Attempt {n}:\n{_one_chain(chain)}" for n, chain in enumerate(chains, 1)]
    votes = tally((chain.answer for chain in chains), question)
    counts = "; ".join(f"{answer} ({count} of {len(chains)})" for answer, count in votes)
    return "\n\n".join([*attempts, f"Their answers: {counts}"] if votes else attempts)


def _one_chain(chain: Chain) -> str:
    lines = [format_chain(chain.steps)]
    if chain.answer:
        lines.append(f"Final answer: {chain.answer}")
    lines += [f"Correction from a calculator: {flag}" for flag in _flags(chain)]
    return "\n".join(filter(None, lines))


def _flags(chain: Chain) -> list[str]:
    flags = [flag for step in chain.steps for flag in problems_in(step)]
    return list(dict.fromkeys(flags + check_arithmetic(chain.answer)))


def problems_in(step: Step) -> list[str]:
    return list(dict.fromkeys(check_arithmetic(step.title) + check_arithmetic(step.content)))
