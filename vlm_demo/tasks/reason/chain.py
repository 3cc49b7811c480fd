"""Reading a model's reasoning as titled steps and a final answer, even while it streams in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vlm_demo.tasks.reason.answers import bare_answer, concluded_answer, stated_answer
from vlm_demo.tasks.reason.chain_json import split_json
from vlm_demo.tasks.reason.steps import ANSWER_TITLE, Step, is_value, read_lines

__all__ = ["Chain", "Step", "format_chain", "parse_chain"]

_TAG_NAMES = ("thoughts", "thought", "thinking", "think", "answer")
_TAG = re.compile(rf"<(/?)({'|'.join(_TAG_NAMES)})>", re.I)
_CUT_TAG = re.compile(r"(?:</|<(?=[a-z])|(?<!\w )<)([a-z]{0,8})\Z", re.I)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t]*\n")


@dataclass(frozen=True)
class Chain:
    """`answer` is empty unless the chain states one."""

    steps: tuple[Step, ...]
    answer: str


def parse_chain(text: str) -> Chain:
    """Read any text, whole or cut short, in linear time. Only structural markers are dropped."""
    reasoning, reply, tagged_answer = _split_at_tags(text)
    steps = [step for part in reasoning for step in _read_steps(part)]
    if tagged_answer:
        return Chain((*steps, *_read_steps(reply)), bare_answer(tagged_answer))
    ending = _read_reply(reply)
    if ending.answer:
        return Chain((*steps, *ending.steps), ending.answer)
    return _take_answer([*steps, *ending.steps])


def format_chain(steps: Iterable[Step]) -> str:
    """One `Title: content` entry a step. Further lines are indented, to stay in their step."""
    entries: list[str] = []
    for step in steps:
        title = " ".join(step.title.split()).rstrip(":")
        first, *rest = step.content.strip().splitlines() or [""]
        if not title and not first:
            continue
        if entries and (not title or not first or is_value(first)):
            entries.append("")  # or it would read as more of the step before
        entries.append(f"{title}: {first}".rstrip() if title else first)
        entries.extend(f"  {line}".rstrip() for line in rest)
    return "\n".join(entries)


def _split_at_tags(text: str) -> tuple[list[str], str, str]:
    """The pieces of reasoning, the reply that follows the last block, and any <answer>."""
    text = "\n".join(text.removeprefix("\ufeff").replace("\xa0", " ").splitlines())
    cut = _CUT_TAG.search(text)
    if cut and any(name.startswith(cut[1].lower()) for name in _TAG_NAMES):
        text = text[: cut.start()]
    first, *rest = _TAG.split(text)
    reasoning, reply, answers = [first], list[str](), list[str]()
    block_closed = False
    for slash, name, piece in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        is_answer = name.lower() == "answer"
        if not is_answer:
            reasoning += reply
            reply, block_closed = [], bool(slash)
        if is_answer and not slash:
            answers.append(piece.strip())
        else:
            (reply if block_closed else reasoning).append(piece)
    *earlier, last = [answer for answer in answers if answer] or [""]
    return reasoning + earlier, "\n".join(reply), last


def _read_steps(text: str) -> list[Step]:
    steps: list[Step] = []
    for part in split_json(text):
        steps += read_lines(part) if isinstance(part, str) else part
    return steps


def _read_reply(reply: str) -> Chain:
    """What follows a block is the answer, unless it goes on reasoning and then states one."""
    steps = _read_steps(reply)
    chain = _take_answer(steps)
    if not steps or (chain.answer and len(steps) > 1) or len(chain.steps) < len(steps):
        return chain
    return Chain((), bare_answer(reply))


def _take_answer(steps: list[Step]) -> Chain:
    """Lift out the last step titled as the answer, or else quote one stated or concluded."""
    for index in reversed(range(len(steps))):
        step = steps[index]
        if ANSWER_TITLE.fullmatch(step.title):
            answer, *more = _PARAGRAPH_BREAK.split(step.content, maxsplit=1)
            remarks = [Step("", remark.strip()) for remark in more]
            return Chain((*steps[:index], *remarks, *steps[index + 1 :]), bare_answer(answer))
    stated = (stated_answer(f"{step.title}\n{step.content}") for step in reversed(steps))
    concluded = concluded_answer(steps[-1]) if steps else ""
    return Chain(tuple(steps), next(filter(None, stated), concluded))
