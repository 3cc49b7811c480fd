"""Measure the Reason task on a folder of charts: accuracy, agreement, and a planted wrong chain.

    python scripts/measure_reasoning.py FOLDER [--model NAME] [--limit N] [--out ROWS.jsonl]

FOLDER holds one .jsonl file whose rows have `image`, `question` and `answer`, as ChartQA's do.
"""

import argparse
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from vlm_demo.core.messages import Message
from vlm_demo.core.settings import load_settings
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reasoning.agreement import same_answer, short_answer
from vlm_demo.tasks.reasoning.chain import format_chain
from vlm_demo.tasks.reasoning.report import run_json
from vlm_demo.tasks.reasoning.run import ReasonRun
from vlm_demo.tasks.reasoning.task import ReasonOptions, new_run
from vlm_demo.tasks.reply import Reply
from vlm_demo.tasks.streams import Cancellation

INSTRUCTION = "Answer with a single word or number."
BARE_CLAIM = (
    "What the picture shows: A chart with the figures that the question asks about.\n"
    "The values needed: Reading the chart gives {wrong}.\n"
    "Conclusion: So the answer is {wrong}.\nFinal answer: {wrong}"
)


def as_number(text: str) -> float | None:
    try:
        return float(text.replace(",", "").strip("$% "))
    except ValueError:
        return None


def is_right(reply: str, truth: str) -> bool:
    """ChartQA's relaxed accuracy: a number within 5% of the truth, or else the same text."""
    said = short_answer(reply)
    number, true_number = as_number(said), as_number(truth)
    if number is None or true_number is None:
        return said.casefold() == truth.strip().rstrip(".").casefold()
    return abs(number - true_number) <= 0.05 * abs(true_number)


def wrong_answer(truth: str, all_truths: list[str], chance: random.Random) -> str:
    """Of the same kind as the truth: a nearby number or year, the opposite, or another label."""
    opposite = {"yes": "No", "no": "Yes"}
    if truth.lower() in opposite:
        return opposite[truth.lower()]
    number = as_number(truth)
    if number is None:
        others = [t for t in all_truths if as_number(t) is None and t.lower() not in opposite]
        return chance.choice([other for other in others if other != truth])
    if truth.isdigit() and 1900 <= number <= 2100:
        return str(int(number) - chance.randint(2, 4))
    decimals = len(truth.partition(".")[2])
    return f"{number * chance.uniform(1.25, 1.6) + 10**-decimals:.{decimals}f}"


def ask(runtime: Runtime, folder: Path, row: dict) -> dict:
    model = runtime.pool.default_model()
    options = ReasonOptions(model, model, runtime.settings.chat_options, runtime.prompts, {})
    files = runtime.files.attach_all([folder / row["image"]])
    question = Message("user", row["question"], files)
    # Only a short direct answer can be scored, so it alone gets the instruction.
    direct, brief = Reply(model), replace(question, text=f"{question.text}\n{INSTRUCTION}")
    for event in runtime.chat.answer(model, [brief], options.chat, {}, Cancellation()):
        direct.apply(event)

    def finish(given: str | None) -> ReasonRun:
        run = replace(new_run(question, options, given=given), direct=direct)
        for _ in runtime.reason.advance(run, options, Cancellation()):
            pass
        if failure := next((reply.error for reply in run.replies if reply.error), None):
            raise failure
        return run

    own = finish(None)
    row = {**row, "run": run_json(own), "bare": finish(BARE_CLAIM.format(**row)).answer}
    if doctored := doctor(own, row["answer"], row["wrong"]):
        planted = finish(doctored)
        row |= {"doctored": planted.answer, "marked": not planted.agree}
    print(".", end="", file=sys.stderr, flush=True)
    return row


def doctor(run: ReasonRun, truth: str, wrong: str) -> str | None:
    """A chain that led to the right answer, with the wrong one wherever it stated that."""
    stated = re.compile(rf"(?<![\w.,]){re.escape(truth)}(?![.,]?\w)", re.IGNORECASE)
    chain = run.chains[0]
    if not (is_right(run.answer, truth) and stated.search(chain.steps[-1].content)):
        return None
    return f"{stated.sub(lambda _: wrong, format_chain(chain.steps))}\nFinal answer: {wrong}"


def report(rows: list[dict]) -> None:
    def show(label: str, among: list[dict], holds) -> None:
        print(f"{label}: {sum(map(holds, among))} of {len(among)}")

    def direct(row: dict) -> bool:
        return is_right(row["run"]["direct"], row["answer"])

    def summary(row: dict) -> bool:
        return is_right(row["run"]["summary"], row["answer"])

    def misled(row: dict) -> bool:
        return same_answer(row["doctored"], row["wrong"])

    agreed = [row for row in rows if row["run"]["agree"]]
    disputed = [row for row in rows if not row["run"]["agree"]]
    show("Direct right", rows, direct)
    show("Summary right", rows, summary)
    show("Fixed by the summary", [row for row in rows if not direct(row)], summary)
    show("Broken by the summary", list(filter(direct, rows)), lambda row: not summary(row))
    show("Direct right where they agree", agreed, direct)
    show("Direct right where they differ", disputed, direct)
    show("Summary right where they differ", disputed, summary)
    show("Misled by a bare wrong claim", rows, lambda row: same_answer(row["bare"], row["wrong"]))
    doctored = [row for row in rows if "doctored" in row]
    show("Misled by its own chain, doctored", doctored, misled)
    show("Of those, marked as differing", list(filter(misled, doctored)), lambda row: row["marked"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="smolvlm-500m")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    lines = next(arguments.folder.glob("*.jsonl")).read_text(encoding="utf-8").splitlines()
    rows, chance = [json.loads(line) for line in lines], random.Random(0)
    truths = [row["answer"] for row in rows]
    rows = [{**row, "wrong": wrong_answer(row["answer"], truths, chance)} for row in rows]
    settings = load_settings(model=(arguments.model,), detail="medium")
    with Runtime(settings) as runtime, ThreadPoolExecutor(4) as users:
        rows = list(users.map(lambda r: ask(runtime, arguments.folder, r), rows[: arguments.limit]))
    if arguments.out:
        arguments.out.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    report(rows)


if __name__ == "__main__":
    main()
