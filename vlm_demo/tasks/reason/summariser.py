"""Summarising chains: the final answer first, then the reason for it."""

import re
from collections.abc import Callable, Iterator, Sequence

from vlm_demo.core.errors import TooLongError
from vlm_demo.core.events import Text
from vlm_demo.core.numbers import find_numbers, parse_number
from vlm_demo.tasks.reason.agreement import same_answer, tally
from vlm_demo.tasks.reason.answers import stated_answer
from vlm_demo.tasks.reason.arithmetic import Slip, check_arithmetic, find_slips
from vlm_demo.tasks.reason.calculation import calculation_in, is_open, needs_working, number_in
from vlm_demo.tasks.reason.chain import Chain, Step, format_chain
from vlm_demo.tasks.reason.model_calls import Brief, ModelCalls
from vlm_demo.tasks.reason.prompts import (
    ASK_BRIEFLY,
    ASK_FOR_SUMMARY,
    CONCLUDE,
    GUIDED_OPEN_VERDICT,
    GUIDED_QUESTION,
    GUIDED_REASON,
    GUIDED_VERDICT,
    LOOK,
    READ,
)
from vlm_demo.tasks.reason.reasoner import as_own_words
from vlm_demo.tasks.reply import ChatEvent

_ESTIMATE = 0.1
_COPYING_ODDS = 2  # having just been written makes any answer likelier, so it must win clearly
_GROUNDS_WORDS = range(5, 50)
_OPEN_TOKENS = 96
_REASON_TOKENS = 64


def summarise(
    calls: ModelCalls, chains: Sequence[Chain], template: str | None, guided: bool, by_hand: bool
) -> Iterator[ChatEvent]:
    """`by_hand` says that a person supplied or changed a chain."""
    notes = _write_notes(chains, calls.question.text)
    try:
        if guided and template is None:
            yield from _guided(calls, chains, notes, by_hand)
            yield calls.done()
        else:
            yield from calls.reply(template or ASK_FOR_SUMMARY, notes)
    except TooLongError as error:
        what = "The chain" if len(chains) == 1 else f"The {len(chains)} chains"
        raise TooLongError(
            f"{what} ({len(notes):,} characters) will not fit beside the pictures in the context"
            f" of {calls.model}: shorten or delete steps, or lower the detail."
        ) from error


def _guided(
    calls: ModelCalls, chains: Sequence[Chain], notes: str, by_hand: bool
) -> Iterator[ChatEvent]:
    question = calls.question.text
    if is_open(question):
        yield from _in_sentences(calls, notes)
        return
    if calculated := _calculated(chains, question):
        working = " ".join(step.content for step in calculated.steps)
        yield Text(f"{calculated.answer}\n\n{working}")
        return
    if len(chains) == 1 and not by_hand:
        # Copying a stated answer is always probable, however little the steps support it.
        evidence = tuple(step for step in chains[0].steps if step.title != CONCLUDE)
        notes = _one_chain(Chain(evidence, ""), as_own_words) or notes
    start = GUIDED_VERDICT.format(notes=notes)
    own = Brief("", None) if by_hand else (yield from calls.brief())
    drawn = yield from calls.brief(start=start)
    if by_hand and not drawn.text:
        own = yield from calls.brief()
    if calls.action.cancelled:
        return
    agreed = _agreed(own.text, drawn.text, question)
    if own.text and not agreed and _overrules(own, drawn, question):
        why = (
            f'The chain points to "{drawn.text}", but' if drawn.text else "The chain is unclear, so"
        )
        yield Text(f"{own.text}\n\n{why} this answer comes from a fresh look at the picture.")
    elif corrected := _corrected(drawn.text, chains):
        yield Text(corrected)
    elif answer := agreed or drawn.text:
        yield Text(answer)
        if grounds := _grounds(answer, chains):
            yield Text(f"\n\n{grounds}")
        else:
            yield from _explained(calls, f"{start} {answer}.")
    else:  # it has no short answer to give, with the chain or without
        yield from _in_sentences(calls, notes)


def _in_sentences(calls: ModelCalls, notes: str) -> Iterator[ChatEvent]:
    start = GUIDED_OPEN_VERDICT.format(notes=notes)
    yield from calls.passage(GUIDED_QUESTION, start, _OPEN_TOKENS, 2)


def _calculated(chains: Sequence[Chain], question: str) -> Chain | None:
    """If we did the sums of every chain, one with the commonest result."""
    calculation = calculation_in(question)
    results = [calculation.result_of(chain) if calculation else "" for chain in chains]
    if not all(results):
        return None
    result = max(results, key=results.count)
    return Chain(chains[results.index(result)].steps, result)


def _overrules(own: Brief, drawn: Brief, question: str) -> bool:
    """Whether the answer given without the chain is the safer one."""
    if not drawn.text:
        return True
    if own.probability is None or drawn.probability is None:
        return False
    # A number read off an axis is improbable digit for digit, and yet near the truth.
    is_estimate = number_in(own.text) is not None and own.probability < _ESTIMATE
    if is_estimate and not needs_working(question):
        return True
    return drawn.probability < _COPYING_ODDS * own.probability


def _corrected(answer: str, chains: Sequence[Chain]) -> str:
    """The right result and why, if the answer is the wrong result of a flagged sum."""
    for slip in (slip for chain in chains for slip in _slips(chain)):
        if same_answer(answer, slip.wrong):
            return f"{slip.right}\n\nThe chain has a slip in its arithmetic: {slip}"
    return ""


def _agreed(own: str, drawn: str, question: str) -> str:
    """The answer, if both give it. Of "4" and "4 tonnes" the bare one: the reason has the unit."""
    numbers = [find_numbers(text) for text in (own, drawn)]
    values = {n[0].values[:1] if len(n) == 1 and not n[0].span[0] else () for n in numbers}
    if len(values) == 1 and all(values):
        return min(own, drawn, key=len)
    is_named = own and not parse_number(own) and _mentions(drawn, own)
    return own if is_named or same_answer(own, drawn, question) else ""


def _mentions(text: str, answer: str) -> bool:
    if number := parse_number(answer):
        return any(number.value in other.values for other in find_numbers(text))
    text, answer = (words.replace(",", "") for words in (text, answer))
    return bool(re.search(rf"(?<![\w.]){re.escape(answer)}(?!\.?\w)", text, re.I))


def _grounds(answer: str, chains: Sequence[Chain]) -> str:
    """The step that gives the answer. Asked for a new reason, a small model invents one."""
    steps = [
        step
        for chain in chains
        for step in chain.steps
        if step.title != LOOK
        and len(step.content.split()) in _GROUNDS_WORDS
        and not (problems_in(step) or stated_answer(step.content))
    ]
    giving = [step for step in steps if _mentions(step.content, answer)]
    readings = [step for step in steps if step.title == READ and len(chains) == 1]
    return next((step.content for step in giving + readings), "")


def _explained(calls: ModelCalls, verdict: str) -> Iterator[ChatEvent]:
    lead_in = f"\n\n{GUIDED_REASON}"
    for event in calls.passage(ASK_BRIEFLY, f"{verdict} {GUIDED_REASON}", _REASON_TOKENS, 1):
        if isinstance(event, Text):  # shown only once the model has words to follow it
            event, lead_in = Text(lead_in + event.text), ""
        yield event


def _write_notes(chains: Sequence[Chain], question: str) -> str:
    """The chains as the summariser reads them, with wrong sums pointed out."""
    if len(chains) == 1:
        return _one_chain(chains[0])
    attempts = [f"Attempt {n}:\n{_one_chain(chain)}" for n, chain in enumerate(chains, 1)]
    votes = tally((chain.answer for chain in chains), question)
    counts = "; ".join(f"{answer} ({count} of {len(chains)})" for answer, count in votes)
    return "\n\n".join([*attempts, f"Their answers: {counts}"] if votes else attempts)


def _one_chain(chain: Chain, write: Callable[[Sequence[Step]], str] = format_chain) -> str:
    lines = [write(chain.steps)]
    if chain.answer:
        lines.append(f"Final answer: {chain.answer}")
    lines += [f"Correction from a calculator: {slip}" for slip in _slips(chain)]
    return "\n".join(filter(None, lines))


def _slips(chain: Chain) -> list[Slip]:
    texts = (text for step in chain.steps for text in (step.title, step.content))
    return find_slips(*texts, chain.answer)


def problems_in(step: Step) -> list[str]:
    return check_arithmetic(step.title, step.content)
