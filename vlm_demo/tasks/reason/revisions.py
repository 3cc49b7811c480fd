"""A person's changes to a run. Each gives a new version and leaves the old one as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vlm_demo.tasks.reason.chain import Chain, Step
from vlm_demo.tasks.reason.formula import formula_in, worked
from vlm_demo.tasks.reason.prompts import CONCLUDE, GUIDED_CONCLUSION
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reason.steps import is_value
from vlm_demo.tasks.reason.task import ReasonOptions
from vlm_demo.tasks.reply import Reply


@dataclass(frozen=True)
class Place:
    chain: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step + 1}" + (f" of chain {self.chain + 1}" if self.chain else "")


def find_step(run: ReasonRun, target: str) -> Place | None:
    """`target` is "CHAIN.STEP", both from 0."""
    places = (
        Place(chain, step)
        for chain, draft in enumerate(run.drafts)
        for step in range(len(draft.chain.steps))
    )
    return next((place for place in places if f"{place.chain}.{place.step}" == target), None)


def edited(run: ReasonRun, place: Place, content: str) -> ReasonRun:
    steps = list(run.drafts[place.chain].chain.steps)
    label, colon, _ = steps[place.step].content.rpartition(": ")
    is_bare = formula_in(steps) and is_value(content) and ";" not in label
    steps[place.step] = replace(
        steps[place.step], content=(label + colon) * bool(is_bare) + content
    )
    if place.step < len(steps) - 1 and (formula := formula_in(steps)):
        chain = worked(steps, formula)  # as in a spreadsheet, the sum follows its values
        steps = list(chain.steps) if chain else steps[:-1]
    elif place.step < len(steps) - 1:
        steps = _without_old_conclusion(steps, run.drafts[place.chain].chain)
    return replace(_with_steps(run, place, steps), origin=f"Edited {place}")


def deleted(run: ReasonRun, place: Place) -> ReasonRun:
    steps = list(run.drafts[place.chain].chain.steps)
    del steps[place.step]
    steps = _without_old_conclusion(steps, run.drafts[place.chain].chain)
    return replace(_with_steps(run, place, steps), origin=f"Deleted {place}")


def continued(run: ReasonRun, place: Place, options: ReasonOptions) -> ReasonRun:
    kept = run.drafts[place.chain].chain.steps[: place.step + 1]
    return summarised(_with_steps(run, place, kept, Reply(options.model)), options)


def summarised(run: ReasonRun, options: ReasonOptions) -> ReasonRun:
    """A direct answer that failed or was stopped is asked for again too."""
    direct = run.direct if run.direct.answered else Reply(options.model)
    return replace(run, direct=direct, summary=Reply(options.summary_model), misreadings=[])


def _without_old_conclusion(steps: list[Step], old: Chain) -> list[Step]:
    """Our closing step only repeats the chain's answer, so it goes when that does."""
    closing = Step(CONCLUDE, GUIDED_CONCLUSION.format(old.answer))
    return [step for step in steps if step != closing] or steps


def _with_steps(
    run: ReasonRun, place: Place, steps: Sequence[Step], reply: Reply | None = None
) -> ReasonRun:
    """The chain's old answer goes with the summary, or the summariser would just copy it."""
    drafts = list(run.drafts)
    drafts[place.chain] = Draft(Chain(tuple(steps), ""), reply, drafts[place.chain].opening, True)
    return replace(run, drafts=drafts, summary=None, misreadings=[])
