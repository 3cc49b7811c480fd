"""Summarising chains: their values are checked against the picture, then comes the answer."""

import re
from collections.abc import Generator, Iterator, Sequence
from decimal import Decimal
from itertools import islice

from vlm_demo.core.errors import TooLongError
from vlm_demo.core.events import Text
from vlm_demo.core.numbers import find_numbers, parse_number
from vlm_demo.documents.values import YEAR, Value
from vlm_demo.tasks.reason.agreement import same_answer
from vlm_demo.tasks.reason.answers import split_sentences
from vlm_demo.tasks.reason.arithmetic import check_arithmetic, corrected, find_slips
from vlm_demo.tasks.reason.chain import Chain, Step, format_chain
from vlm_demo.tasks.reason.formula import CALCULATE, explained, formula_in, worked
from vlm_demo.tasks.reason.model_calls import ModelCalls, Said
from vlm_demo.tasks.reason.outline import has_operation
from vlm_demo.tasks.reason.prompts import ASK_FOR_SUMMARY, GUIDED_QUESTION, GUIDED_STEPS, READ
from vlm_demo.tasks.reason.reasoner import SURE, calculated, is_open, reread, understood
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.steps import is_value
from vlm_demo.tasks.reply import ChatEvent

_ROUNDING, _ROUGH, _ESTIMATE = Decimal("0.01"), Decimal("0.05"), Decimal("0.15")
_ABOUT = re.compile(r"(?:about|around|roughly|approximately|[~≈]) ?\Z")
_MOST_CLAIMS, _LONGEST_CLAIM = 60, 300  # each costs time to check
_SHORT_WORDS = 5
_OPEN_TOKENS = 96


def summarise(
    calls: ModelCalls, run: ReasonRun, template: str | None, guided: bool
) -> Iterator[ChatEvent]:
    try:
        if guided and template is None:
            yield from _guided(calls, run)
            return
        if run.by_hand:
            yield from calls.read()
            yield from _check(calls, run)
        yield from calls.reply(template or ASK_FOR_SUMMARY, _notes(run), checked=True)
    except TooLongError as error:
        what = "The chain" if len(run.chains) == 1 else f"The {len(run.chains)} chains"
        raise TooLongError(
            f"{what} ({len(_notes(run)):,} characters) will not fit beside the pictures in the"
            f" context of {calls.model}: shorten or delete steps, or lower the detail."
        ) from error


def _check(calls: ModelCalls, run: ReasonRun) -> Iterator[ChatEvent]:
    """Notes in `run` each labelled value that the picture shows otherwise."""
    for chain, draft in enumerate(run.drafts if calls.values else ()):
        claims = (
            (index, sentence[:_LONGEST_CLAIM])
            for index, step in enumerate(draft.chain.steps)
            for sentence in split_sentences(_claims(step).replace("; ", "\n"))
            if step.title != CALCULATE and find_numbers(sentence)
        )
        for index, sentence in islice(claims, _MOST_CLAIMS):
            text = yield from _misreading(calls, sentence, bool(draft.edited or draft.reply))
            if text and not calls.action.cancelled:
                run.misreadings.append((chain, index, text))


def _claims(step: Step) -> str:
    """In "June: 450", the label became the step's title."""
    return format_chain([step]) if is_value(step.content) else step.content


def _asides(sentence: str, value: Value, count: int) -> Iterator[Decimal]:
    """Numbers that are no reading of the value: a rank or count, a share, a scale, an estimate."""
    size, numbers = abs(value.number or Decimal()), [n for n in find_numbers(sentence) if n.values]
    is_scale = len(numbers) == 2 and not numbers[0].value  # from 0 to 350
    for number in numbers:
        is_rank = number.digits.isdecimal() and 0 < number.value <= min(Decimal(count), size / 10)
        is_share = number.unit == "%" and size > 100 and "%" not in value.text
        is_rough = _ABOUT.search(sentence[: number.span[0]]) and _is_near(
            number.value, size, _ROUGH
        )
        if is_rank or is_share or is_scale or is_rough:
            yield number.value


def _misreading(calls: ModelCalls, sentence: str, is_ours: bool) -> Generator[ChatEvent, None, str]:
    """A chain that this model wrote or a person edited is overruled only by both readers."""
    said = calls.mentions(sentence)
    stated = (mention.values[0] for mention in said if mention.name == "number")
    numbers = [value.number for value in stated if not YEAR.fullmatch(value.text)]
    if slips := find_slips(sentence):  # its result is flagged already, so the right one is checked
        numbers = [number.value for number in find_numbers(slips[-1].right)]
    groups = [mention.values for mention in said if mention.name == "label"]
    shared = [value for value in calls.values if all(value in group for group in groups)]
    named = shared if groups and shared else [group[0] for group in groups if len(group) == 1]
    asides = {n for value in named for n in _asides(sentence, value, len(calls.values))}
    spare = [
        n
        for n in numbers
        if n not in asides and not any(_is_near(n, value.number) for value in named)
    ]
    if len(numbers) < len(named) or not spare or (has_operation(said) and "=" not in sentence):
        return ""
    for value in named:
        if not any(_is_near(number, value.number) for number in numbers):
            # OCR errs too, so the model is asked as well.
            seen = (yield from reread(calls, value)).number
            is_backed = any(
                _is_near(n, seen, _ROUNDING if value.text else _ESTIMATE) for n in spare
            )
            if _is_near(seen, value.number) or not (
                is_backed or is_ours or not (value.text or seen)
            ):
                name, shown = ", ".join(value.names), value.text or f"about {seen}"
                return f"The chain gives {spare[0]} for {name}, but the picture shows {shown}."
    return ""


def _is_near(a: Decimal | None, b: Decimal | None, share: Decimal = _ROUNDING) -> bool:
    return a is not None and b is not None and abs(a - b) <= share * abs(b)


def _guided(calls: ModelCalls, run: ReasonRun) -> Iterator[ChatEvent]:
    said = yield from understood(calls)
    yield from _check(calls, run)
    doubted = {chain for chain, *_ in run.misreadings}
    sound = [draft.chain for n, draft in enumerate(run.drafts) if n not in doubted]
    ours = [w for c in sound if (w := worked(c.steps, formula_in(c.steps))) and w.steps == c.steps]
    answer, why, own = "", "", max(ours, key=ours.count, default=None)
    if not (own or is_open(said)):
        fresh = yield from calls.brief()
        own = (yield from calculated(calls, said, fresh)) if run.by_hand or doubted else None
        answer, why = yield from _weighed(calls, run, own, fresh, has_operation(said))
    remarks = [*dict.fromkeys(text for *_, text in run.misreadings), why]
    if own and answer in ("", own.answer):
        answer = own.answer
        remarks.append(explained(own))
    if not answer:  # an open question, or one to which the model has no short answer
        start = f"{_notes(run)}\nIn summary:"
        answer = (yield from calls.passage(GUIDED_QUESTION, start, _OPEN_TOKENS, 2)).text
        answer += "." * answer[-1:].isalnum()
    yield from (Text(f"{answer}\n\n{' '.join(filter(None, remarks))}".strip()), calls.done())
    if not has_operation(said):  # a result that was worked out is not printed anywhere
        question = calls.question.text
        yield from calls.chat.verify(question, answer, calls.pages, calls.passwords, calls.action)


def _weighed(
    calls: ModelCalls, run: ReasonRun, own: Chain | None, fresh: Said, needs_working: bool
) -> Generator[ChatEvent, None, tuple[str, str]]:
    """The chains' answer or the picture's, with the reason. `own` is what its print gives."""
    seen = own.answer if own else _as_printed(fresh, calls.values)
    anew = f"A fresh look at the picture gives {fresh.text}." if seen and not own else ""
    if run.misreadings:
        return seen, anew
    steps = [step for chain in run.chains for step in chain.steps]
    drawn = Said(run.votes[0][0] if run.votes else "", 0)
    if drawn.number is None and not 0 < len(drawn.text.split()) <= _SHORT_WORDS:
        drawn = yield from calls.brief(start=f"{_notes(run)}\nAnswer:")
    if slips := find_slips(format_chain(steps), drawn.text):
        is_last = same_answer(drawn.text, slips[0].wrong) or slips[0].wrong in steps[-1].content
        why = f"The chain has a slip in its arithmetic: {slips[0]}"
        return slips[0].right if is_last and not (own or slips[1:]) else seen, why
    grounds = _grounds(steps, Said(drawn.text or seen, 0))
    if not drawn.text or same_answer(drawn.text, seen, calls.question.text):
        return seen, "" if own else grounds or anew
    is_result = any(f"= {drawn.text}" in step.content for step in steps)
    is_printed = any(_is_near(drawn.number, value.number) for value in calls.values)
    is_invented = not (is_printed or needs_working or None in (drawn.number, fresh.number))
    is_refuted = is_invented and not _is_near(drawn.number, fresh.number, _ESTIMATE)
    is_guess = not run.by_hand and all(step.title in GUIDED_STEPS for step in steps)
    # A person who edits a chain has seen what the model reads, so only the print overrules them.
    is_edited = any(draft.edited for draft in run.drafts)
    is_doubted = not is_edited and (is_guess or is_refuted or fresh.probability > SURE)
    if seen and not is_result and (own or is_doubted):
        return seen, f'The picture does not bear out the chain\'s "{drawn.text}". {anew}'.strip()
    return drawn.text, grounds


def _grounds(steps: Sequence[Step], answer: Said) -> str:
    """The step to quote for an answer. One that gives other numbers would contradict it."""
    giving = [s.content for s in steps if s.title == READ]
    giving += [s.content for s in steps if answer.text in s.content]
    for text in giving:
        numbers = [value for number in find_numbers(text) for value in number.values]
        if len(text) < _LONGEST_CLAIM and (not numbers or answer.number in (None, *numbers)):
            return text
    return ""


def _as_printed(said: Said, values: Sequence[Value]) -> str:
    """A number without the unit that the picture gives all its values, as a calculation's is."""
    is_label = any(same_answer(said.text, name) for value in values for name in value.names)
    is_value = any(said.number == value.number for value in values if value.text)
    is_alone = len(find_numbers(said.text)) == 1 and not is_label
    return f"{said.number:f}" if is_alone and (is_value or parse_number(said.text)) else said.text


def _notes(run: ReasonRun) -> str:
    """The chains as the summariser reads them. What follows a fault may build on it, so it goes."""
    notes = []
    for index, draft in enumerate(run.drafts):
        steps, answer = draft.chain.steps, draft.chain.answer
        last = next((n for n in range(len(steps)) if run.problems(index, n)), None)
        faults = check_arithmetic(answer) if last is None else run.problems(index, last)
        ending = [f"Correction: {fault}" for fault in faults]
        ending += [f"Final answer: {answer}"] if answer and not faults else []
        shown = format_chain(steps if last is None else steps[: last + 1])
        notes.append("\n".join([corrected(shown), *ending]).strip())
    if len(notes) == 1:
        return notes[0]
    counts = "; ".join(f"{answer} ({count} of {len(notes)})" for answer, count in run.votes)
    attempts = [f"Attempt {n}:\n{text}" for n, text in enumerate(notes, 1) if text]
    is_sound = counts and not any("\nCorrection: " in f"\n{text}" for text in notes)
    return "\n\n".join([*attempts, f"Their answers: {counts}"] if is_sound else attempts)
