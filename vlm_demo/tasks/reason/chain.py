"""Reading a model's reasoning as titled steps and a final answer, even while it streams in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vlm_demo.tasks.reason.answers import bare_answer, concluded_answer, stated_answer
from vlm_demo.tasks.reason.steps import ANSWER_TITLE, Step, is_value, read_steps

__all__ = ["Chain", "Step", "format_chain", "parse_chain"]

_THOUGHT_TAG = re.compile(r"<(/?)(?:thoughts?|think|thinking)>", re.I)
_CUT_TAG = re.compile(r"(?<!\w )<(?:/?(?:t[a-z]{0,7}|a[a-z]{0,5})?)\Z|</answer>", re.I)


@dataclass(frozen=True)
class Chain:
    """`answer` is empty unless the chain states one."""

    steps: tuple[Step, ...]
    answer: str


def parse_chain(text: str) -> Chain:
    """Read any text, whole or cut short."""
    text = _CUT_TAG.sub(
        "", "\n".join(text.removeprefix("\ufeff").replace("\xa0", " ").splitlines())
    )
    parts = _THOUGHT_TAG.split(re.sub("(?i)<answer>", "\nAnswer: ", text))
    steps = [step for part in parts[:-1:2] for step in read_steps(part)]
    ending = list(read_steps(parts[-1]))
    if parts[-2:-1] == ["/"] and len(ending) == 1 and not ANSWER_TITLE.fullmatch(ending[0].title):
        return Chain(tuple(steps), bare_answer(parts[-1]))  # what follows the thoughts
    steps += ending
    for index, step in reversed(list(enumerate(steps))):
        if ANSWER_TITLE.fullmatch(step.title):
            answer, *more = step.content.split("\n\n", 1)
            steps[index : index + 1] = [Step("", remark.strip()) for remark in more]
            return Chain(tuple(steps), bare_answer(answer))
    stated = (stated_answer(f"{step.title}\n{step.content}") for step in reversed(steps))
    return Chain(
        tuple(steps), next(filter(None, stated), concluded_answer(format_chain(steps[-1:])))
    )


def format_chain(steps: Iterable[Step]) -> str:
    """One `Title: content` entry a step. Further lines are indented, to stay in their step."""
    entries: list[str] = []
    for step in steps:
        title = " ".join(step.title.split()).rstrip(":")
        first, *rest = step.content.strip().splitlines() or [""]
        if entries and (not title or not first or is_value(first)):
            entries.append("")  # or it would read as more of the step before
        entries.append(f"{title}: {first}".rstrip() if title else first)
        entries.extend(f"  {line}".rstrip() for line in rest)
    return "\n".join(entries)
