"""Rows through the model a few at a time, and back in their order as lines of output."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice

from PIL import Image

from vlm_demo.backends.contract import Part, Picture, PromptTurn, Request
from vlm_demo.core.errors import BusyError, InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Done, Status, Text
from vlm_demo.core.messages import Attachment, Keyring, Message
from vlm_demo.prompt.files import pick_pages
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.verbatim import Said, Shown, plan_verbatim
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.batch.options import LONGEST_VALUE, BatchOptions
from vlm_demo.tasks.batch.rows import Media, Row
from vlm_demo.tasks.reason.answers import short_answer
from vlm_demo.tasks.reason.chain import format_chain
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.reply import ChatEvent, Reply
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.streams import Action

_ASK_FOR_A_LETTER = "Answer with the letter of the right option."
_IN_FLIGHT = {"reference": 2, "fast": 4, "server": 8}
_HEARTBEAT_S = 0.25
_BUSY_RETRY_S = 0.5
_LONGEST_BUSY_S = 120
_MOST_FAILURES_IN_A_ROW = 5
_log = logging.getLogger(__name__)


@dataclass
class Result:
    source: Row
    row: Record  # as it is written
    attachments: dict[str, Attachment] = field(default_factory=dict)  # by their names in the row
    pages: dict[str, int] = field(default_factory=dict)  # the first that was read of each file
    error: VlmDemoError | None = None


class BatchRunner:
    """One run. A bad row becomes a result with an `error`; a bad model or server raises."""

    def __init__(
        self, task: ReasonTask, options: BatchOptions, locate: Locate, action: Action
    ) -> None:
        # Held for the run, so that an adapter saved again meanwhile changes none of its answers.
        chat = replace(task.chat, backend_for=cache(task.chat.backend_for))
        self.task, self.options, self.locate = replace(task, chat=chat), options, locate
        self.status, self._action = "Starting", action

    def results(self, rows: Iterable[Row], at_once: int | None = None) -> Iterator[Status | Result]:
        """Yields a few times a second. Ends early if cancelled, with no gap among the results."""
        chat, options = self.task.chat, self.options
        chat.check(options.addition or "-", options.chat)
        yield Status(f"Preparing {options.model}")
        specs = [chat.backend_for(model).spec for model in options.models]
        at_once = at_once or _IN_FLIGHT[specs[0].engine]
        threads = ThreadPoolExecutor(at_once, "vlm-demo-batch")
        try:
            with self._action.part() as run:
                futures = (threads.submit(self._settle, row, run) for row in rows)
                # Twice as many wait as run, so that one long answer leaves no thread idle.
                yield from self._in_order(futures, 2 * at_once, run)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _in_order(
        self, futures: Iterator[Future[Result]], window: int, run: Action
    ) -> Iterator[Status | Result]:
        pending, failures = deque(islice(futures, window)), 0
        while pending:
            is_done = wait([pending[0]], _HEARTBEAT_S).done
            if run.cancelled:
                return
            if not is_done:
                yield Status(self.status)
                continue
            result = pending.popleft().result()
            yield result
            # Rows that are asked again were far apart, and must not keep the rest from their turn.
            is_failure = isinstance(result.error, ModelError) and not result.source.is_retry
            failures = failures + 1 if is_failure else 0
            if failures == _MOST_FAILURES_IN_A_ROW:
                raise ModelError(f"{failures} rows failed one after another. {result.error}")
            pending.extend(islice(futures, 1))

    def _settle(self, row: Row, run: Action) -> Result:
        """A row is blamed only if the model answers something else, and fails on it twice."""
        tries_left, give_up_at = 2, time.monotonic() + _LONGEST_BUSY_S
        while True:
            with run.part() as part:
                attempt = _Attempt(self, row, part)
                result = attempt.make()
            if (error := result.error) is None or run.cancelled:
                return result
            if isinstance(error, BusyError):
                if time.monotonic() > give_up_at:
                    raise error
                self.status = "Waiting for the model's queue"
                time.sleep(_BUSY_RETRY_S)
                continue
            is_input = isinstance(error, InputError) and not isinstance(error, ModelError)
            if attempt.is_with_model or not is_input:
                self._try_model(run, with_picture=bool(row.files))
            tries_left -= 1
            if is_input or not tries_left:
                return result

    def _try_model(self, run: Action, with_picture: bool) -> None:
        """Raises unless each model starts to answer a trivial question with the run's options."""
        picture: list[Part] = [Picture(Image.new("RGB", (64, 64), "white"))] * with_picture
        turns = (PromptTurn("user", (*picture, "What colour is snow?")),)
        for model in self.options.models:
            backend = self.task.chat.backend_for(model)
            request = Request(turns, "low", self.options.chat_for("").sampling)
            with run.part() as part, suppress(BusyError):
                next((e for e in part.start(backend, request) if isinstance(e, Text)), None)


class _Attempt:
    """At one row. Its result holds as much as was done, even after a failure."""

    def __init__(self, runner: BatchRunner, row: Row, action: Action) -> None:
        self._runner, self._row, self._action, self._options = runner, row, action, runner.options
        # The row has its own store and decoded pictures, so that nothing of its files outlasts it.
        shared = runner.task.chat
        self._files = shared.planner.files.apart()
        self._chat = replace(shared, planner=replace(shared.planner, files=self._files))
        self._chat_options = self._options.chat_for(row.system)
        self._passwords = Keyring(action.owner)
        self._line: Record = {"id": row.id, "prompt": row.question, "predict": "", **row.columns}
        if row.options:
            self._line["options"] = dict(row.options)
        self._line |= dict.fromkeys(self._options.fields)
        self._result = Result(row, self._line)
        self.is_with_model = False  # a failure now may be the model's fault and not the row's

    def make(self) -> Result:
        try:
            self._ask()
        except VlmDemoError as error:
            self._result.error = error
        except Exception as error:
            _log.exception("A row failed")
            self._result.error = VlmDemoError(f"Something went wrong: {first_line(error)}.")
        if self._result.error:
            self._line["error"] = str(self._result.error)
        return self._result

    def _ask(self) -> None:
        asked = self._row
        if asked.problem:
            raise InputError(asked.problem)
        if addition := self._options.addition or _ASK_FOR_A_LETTER * bool(asked.options):
            *earlier, last = asked.turns
            last = Said("user", (*last.parts, f"\n{addition}" if last.text else addition))
            asked = replace(asked, turns=(*earlier, last))
        for text in filter(None, (turn.text for turn in asked.turns)):
            self._chat.check(text, self._chat_options)
        self._attach()
        direct, seconds = self._follow(self._direct(asked))
        if self._action.cancelled:
            return
        answer = direct.answer()
        self._line["finish_reason"], notes = answer.finish_reason, list(answer.notes)
        self._result.pages = {p.file: p.page for p in reversed(answer.pages) if p.time_s is None}
        if self._options.mode == "reason":
            notes = self._reason(asked, direct, seconds)
        else:
            self._line["predict"] = answer.text
        self.is_with_model = False
        if self._options.fields:
            notes += self._read_fields(answer.text, answer.finish_reason == "length")
        if notes:
            self._line["notes"] = notes

    def _attach(self) -> None:
        self._files.check_count(sum(len(turn.files) for turn in self._row.turns))
        pages = self._options.pages
        paths = {name: self._runner.locate(name) for name in self._row.files}
        short = [name.replace("\\", "/").rpartition("/")[2] for name in paths]
        for (name, path), own_name in zip(paths.items(), short, strict=True):
            password = self._options.passwords.get(path, self._options.password)
            attachment = self._files.attach(path, name, password)
            if short.count(own_name) == 1:  # what the model is told, as in any chat
                attachment = replace(attachment, name=own_name)
            if pages is not None and _is_document(attachment):
                attachment = pick_pages(attachment, pages)
            if password and attachment.kind == "pdf":
                self._passwords[attachment.digest] = password
            self._result.attachments[name] = attachment

    def _direct(self, asked: Row) -> Iterator[ChatEvent]:
        """One file with one question goes as in any chat, and so does a document with its pages."""
        chat, model, files = self._chat, self._options.model, self._result.attachments
        options, passwords = self._chat_options, self._passwords

        def shown(media: Media) -> Shown:
            own = tuple(files[name] for name in media.names)
            return own if media.is_frames else own[0]

        has_frames = any(media.is_frames for turn in asked.turns for media in turn.files)
        has_places = asked.is_placed and (len(asked.turns) > 1 or len(asked.files) > 1)
        plan: Plan | None
        if (has_frames or has_places) and not any(map(_is_document, files.values())):
            said = [turn.with_files(shown) for turn in asked.turns]
            plan = plan_verbatim(chat.planner, chat.backend_for(model), said, options, passwords)
        else:
            messages = []
            for turn in asked.turns:
                own = tuple(files[name] for media in turn.files for name in media.names)
                is_question = turn.role == "user"
                messages.append(Message("user" if is_question else "assistant", turn.text, own))
            # Pages are searched for the question, not for the instruction after it.
            framing = Framing(asked=self._row.question or " ".join(self._options.fields))
            plan = yield from chat.plan(model, messages, options, passwords, self._action, framing)
        if plan:
            self._line["prompt"], self.is_with_model = plan.prepared.prompt, True
            yield from chat.generate(model, plan, self._action)

    def _follow(self, events: Iterable[ChatEvent]) -> tuple[Reply, float]:
        """The reply and its seconds, without the wait for the model to load."""
        reply, first_text_at, seconds = Reply(self._options.model), None, 0.0
        for event in events:
            reply.apply(event)
            if isinstance(event, Plan):  # a smaller one, if a server found the first too long
                self._line["prompt"] = event.prepared.prompt
            elif isinstance(event, Status):
                self._runner.status = event.text
            elif isinstance(event, Text | Done):
                first_text_at = first_text_at or time.monotonic()
                seconds, self._runner.status = time.monotonic() - first_text_at, "Answering"
        if reply.done and reply.done.finish_reason == "cancelled" and not self._action.cancelled:
            raise ModelError(f"{reply.model} stopped before it had answered.")
        return reply, seconds + (reply.done.timings.first_token_s if reply.done else 0)

    def _read_fields(self, answer: str, is_cut_short: bool) -> list[str]:
        """Fills in the row, and returns its notes."""
        try:
            found = json.loads(answer)
            values = {name: found[name] for name in self._options.fields}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if is_cut_short:
                cause = "The answer was cut short before its last field"
                raise InputError(f"{cause}; allow a longer answer.") from error
            raise VlmDemoError("The model did not answer with these fields in JSON.") from error
        self._line.update(values)
        cut = (n for n, v in values.items() if isinstance(v, str) and len(v) == LONGEST_VALUE)
        return [f"{name} was cut at {LONGEST_VALUE} characters." for name in cut]

    def _reason(self, asked: Row, direct: Reply, direct_s: float) -> list[str]:
        """Fills in the row, and returns its notes.

        The chain is not given the instruction: "answer in one word" would leave no chain.
        """
        own, started = self._options, time.monotonic()
        options = ReasonOptions(
            own.model, own.models[-1], self._chat_options, own.prompts, self._passwords
        )
        question = self._as_one_message(self._row)
        run = new_run(question, options, own.chains)
        summary, run.summary, run.direct = run.summary, None, direct
        self._advance(run, options, "Reasoning")
        # Without a chain, reasoning has lost this row. As a failure it would leave the scores.
        if run.chains:
            run.question, run.summary = self._as_one_message(asked), summary
            self._advance(run, options, "Summarising")
            run.question = question
        chains = (
            "\n".join(filter(None, [format_chain(c.steps), c.answer and f"Answer: {c.answer}"]))
            for c in run.chains
        )
        self._line.update(
            predict=run.answer,
            direct=direct.text,
            direct_answer=short_answer(direct.text),
            chain="\n\n".join(chains),
            summary=summary.text if summary else "",
            agree=run.agree,
            direct_s=round(direct_s, 3),
            extra_s=round(time.monotonic() - started, 3),
        )
        return run.notes + ["The model wrote no chain, so there is no summary."] * (not run.chains)

    def _advance(self, run: ReasonRun, options: ReasonOptions, status: str) -> None:
        for _ in replace(self._runner.task, chat=self._chat).advance(run, options, self._action):
            self._runner.status = status
        if failure := next((reply.error for reply in run.replies if reply.error), None):
            raise failure

    def _as_one_message(self, row: Row) -> Message:
        """Reasoning takes one question, so earlier turns are quoted ahead of it."""
        earlier = "".join(f"{turn.role.title()}: {turn.text}\n" for turn in row.turns[:-1])
        files = tuple(self._result.attachments.values())
        return Message("user", f"{earlier}\n{row.question}".strip(), files)


def _is_document(file: Attachment) -> bool:
    return file.kind == "pdf" or file.page_count > 1


class Pace:
    """Counts rows, and tells the time left from those that this run has made."""

    def __init__(self, total: int, done: int = 0) -> None:
        self.total, self.done, self.made = total, done, 0
        self._started = self._latest = time.monotonic()

    def note(self, event: Status | Result) -> None:
        if isinstance(event, Result):
            self.done += 1
            self.made += 1
            self._latest = time.monotonic()
        elif not self.made and event.text.startswith(("Loading", "Downloading")):
            self._started = time.monotonic()  # that happens only once

    @property
    def count(self) -> str:
        return f"{self.done:,} of {self.total:,} row{'s' * (self.total != 1)}"

    @property
    def time_left(self) -> str:
        if not self.made or self.done == self.total:
            return ""
        seconds = (self._latest - self._started) / self.made * (self.total - self.done)
        if seconds < 90:
            return f"about {max(1, round(seconds))} s left"
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
