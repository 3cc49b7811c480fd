"""Summarising chains: the final answer first, then the reason for it."""

from collections.abc import Iterator, Sequence

from vlm_demo.core.errors import TooLongError
from vlm_demo.core.events import Text
from vlm_demo.tasks.reasoning.agreement import short_answer, tally
from vlm_demo.tasks.reasoning.arithmetic import check_arithmetic
from vlm_demo.tasks.reasoning.chain import Chain, Step, format_chain
from vlm_demo.tasks.reasoning.prompts import (
    ASK_FOR_SUMMARY,
    GUIDED_EXPLANATION,
    GUIDED_REASON,
    GUIDED_SUMMARY,
)
from vlm_demo.tasks.reasoning.speaker import Speaker
from vlm_demo.tasks.reply import ChatEvent

_ANSWER_TOKENS = 24
_REASON_TOKENS = 64


def summarise(
    speaker: Speaker, chains: Sequence[Chain], template: str | None, guided: bool
) -> Iterator[ChatEvent]:
    notes = write_notes(chains, speaker.question.text)
    try:
        if guided and template is None:
            yield from _guided(speaker, notes)
        else:
            yield from speaker.reply(template or ASK_FOR_SUMMARY, notes)
    except TooLongError as error:
        what = "The chain" if len(chains) == 1 else f"The {len(chains)} chains"
        raise TooLongError(
            f"{what} ({len(notes):,} characters) will not fit beside the pictures in the context"
            f" of {speaker.model}: shorten or delete steps, or lower the detail."
        ) from error


def _guided(speaker: Speaker, notes: str) -> Iterator[ChatEvent]:
    answer = yield from speaker.passage(GUIDED_SUMMARY, notes, "", _ANSWER_TOKENS, 1)
    if answer.strip() and not speaker.cancellation.cancelled:
        lead_in = f"\n\n{GUIDED_REASON}"
        start = f"The answer is {short_answer(answer)}. {GUIDED_REASON}"
        for event in speaker.passage(GUIDED_EXPLANATION, notes, start, _REASON_TOKENS, 1):
            if isinstance(event, Text):  # shown only once the model has words to follow it
                event, lead_in = Text(lead_in + event.text), ""
            yield event
    yield speaker.done()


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
    flags = [flag for step in chain.steps for flag in problems_in(step)]
    lines += [
        f"Correction from a calculator: {flag}"
        for flag in dict.fromkeys(flags + check_arithmetic(chain.answer))
    ]
    return "\n".join(filter(None, lines))


def problems_in(step: Step) -> list[str]:
    return list(dict.fromkeys(check_arithmetic(step.title) + check_arithmetic(step.content)))
