"""Rows through the model a few at a time, and back in their order as lines of output."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import Part, Picture, PromptTurn, Request
from vlm_demo.core.errors import BusyError, InputError, ModelError, VlmDemoError, first_line
from vlm_demo.core.events import Status, Text, Usage
from vlm_demo.core.memory import return_freed_memory
from vlm_demo.core.messages import Attachment, Keyring, Message, cache_key
from vlm_demo.prompt.files import pick_pages
from vlm_demo.prompt.page_search import PageSearch
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.verbatim import Said, Shown, plan_verbatim
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.batch.lines import Marking, blank
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.rows import Media, Row
from vlm_demo.tasks.batch.scores import labelled_pages
from vlm_demo.tasks.extract.task import extract
from vlm_demo.tasks.reason.answers import short_answer
from vlm_demo.tasks.reason.chain import format_chain
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.reply import ChatEvent, Reply, verdict_json
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.streams import Action

_ASK_FOR_A_LETTER = "Answer with the letter of the right option."
_IN_FLIGHT = {"reference": 2, "fast": 4, "server": 8}
_PAGES_RANKED = 3
_RECENT_DOCUMENTS = 16
_HEARTBEAT_S = 0.25
_BUSY_RETRY_S = 0.5
_LONGEST_BUSY_S = 120
_MOST_FAILURES_IN_A_ROW = 5
_WAITING = re.compile(r"Loading|Downloading|Waiting(:| for a GPU| for another)|Checking .* engine")
_log = logging.getLogger(__name__)


@dataclass
class Result:
    source: Row
    row: Record  # as it is written
    attachments: dict[str, Attachment] = field(default_factory=dict)  # by their names in the row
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
        self._recent: dict[str, None] = {}  # the least recently named first

    def results(self, rows: Iterable[Row], at_once: int | None = None) -> Iterator[Status | Result]:
        """Yields a few times a second. Ends early if cancelled, with no gap among the results."""
        chat, options = self.task.chat, self.options
        chat.check(options.instruction or "-", options.chat)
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
            self._let_go(result)
            # Rows that are asked again were far apart, and must not keep the rest from their turn.
            is_failure = isinstance(result.error, ModelError) and not result.source.is_retry
            failures = failures + 1 if is_failure else 0
            if failures == _MOST_FAILURES_IN_A_ROW:
                raise ModelError(f"{failures} rows failed one after another. {result.error}")
            pending.extend(islice(futures, 1))

    def _let_go(self, result: Result) -> None:
        """Of the text of documents that no recent row has named, so that memory stays level."""
        for file in result.attachments.values():
            key = cache_key(file.digest, Keyring(self._action.owner))
            self._recent[key] = self._recent.pop(key, None)
        while len(self._recent) > _RECENT_DOCUMENTS:
            self._recent.pop(oldest := next(iter(self._recent)))
            self.task.chat.planner.documents.release(oldest)
        if result.source.place % _RECENT_DOCUMENTS == 0:
            return_freed_memory()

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
            request = Request(turns, "low", self.options.chat.sampling)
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
        self._line = blank(row, self._options.fields)
        self._ours: Record = {}  # for the line, where no field has the same name
        self._waited_s, self._is_private = 0.0, False
        self._result = Result(row, self._line)
        self.is_with_model = False  # a failure now may be the model's fault and not the row's

    def make(self) -> Result:
        started = time.monotonic()
        try:
            self._ask()
            self._ours["seconds"] = round(time.monotonic() - started - self._waited_s, 3)
            for _ in self._watched(self._search()):
                if self._action.cancelled:
                    break
        except VlmDemoError as error:
            self._result.error = error
        except Exception as error:
            _log.exception("A row failed")
            self._result.error = VlmDemoError(f"Something went wrong: {first_line(error)}.")
        ours = {"model": self._options.model, **self._ours}
        if self._result.error:
            ours["error"] = str(self._result.error)
        if self._is_private:  # the page keeps rows unencrypted
            self._line["prompt"] = ""
            ours.pop("second_opinion", None)
            for evidence in ours.get("evidence", ()):
                evidence["text"] = ""
        self._line |= {key: v for key, v in ours.items() if key not in self._options.field_names}
        return self._result

    def _ask(self) -> None:
        asked, own = self._row, self._options
        if asked.problem:
            raise InputError(asked.problem)
        if addition := own.instruction or _ASK_FOR_A_LETTER * bool(asked.options):
            *earlier, last = asked.turns
            last = Said("user", (*last.parts, f"\n{addition}" if last.text else addition))
            asked = replace(asked, turns=(*earlier, last))
        for text in filter(None, (turn.text for turn in asked.turns)):
            self._chat.check(text, self._chat_options)
        self._attach()
        self.is_with_model = True
        if own.fields:
            self._read_fields(asked.question)
        else:
            self._answer(asked)

    def _answer(self, asked: Row) -> None:
        own = self._options
        started, direct = time.monotonic(), Reply(own.model)
        for event in self._watched(self._direct(asked)):
            direct.apply(event)
            if isinstance(event, Plan):  # a smaller one follows if a server finds it too long
                self._line["prompt"] = event.prepared.prompt
        if self._action.cancelled:
            return
        if (answer := direct.answer()).finish_reason == "cancelled":
            raise ModelError(f"{direct.model} stopped before it had answered.")
        self._line["finish_reason"] = answer.finish_reason
        self._note_pages((page.file, page.page) for page in answer.pages if page.time_s is None)
        if own.mode == "reason":
            self._reason(asked, direct, time.monotonic() - started - self._waited_s)
            return
        self._line["predict"] = answer.text
        self._note_cost([answer.usage], answer.notes)
        self._ours |= self._named(verdict_json(answer))

    def _read_fields(self, instruction: str) -> None:
        own, files = self._options, list(self._result.attachments.values())
        if not files:
            raise InputError("The row names no file to read the fields from.")
        question = self._chat, own.model, files, own.fields
        reading = extract(*question, self._chat_options, self._passwords, self._action, instruction)

        def statuses() -> Iterator[Status]:
            if found := (yield from reading):
                filled = Marking(own.fields).filled({}, self._named(found.details))
                self._line |= filled | {"prompt": found.prompt, "finish_reason": "stop"}
                self._ours["field_habits"] = found.habits
                self._note_pages(found.pages)
                self._note_cost([found.usage], found.notes)
            elif not self._action.cancelled:
                raise ModelError(f"{own.model} stopped before it had answered.")

        deque(self._watched(statuses()), 0)

    def _search(self) -> Iterator[Status]:
        """For a row with labelled pages: what `search` ranks first, whatever the answer read."""
        files, row = list(self._result.attachments.values()), self._row
        is_open = len(files) == 1 and _is_document(files[0]) and not row.pages
        if is_open and row.question and labelled_pages(row.others):
            file = self._files.open(files[0], self._passwords)
            search = PageSearch(self._chat.planner.documents, file, _PAGES_RANKED)
            self._ours["found_pages"] = list((yield from search.find(row.question)).pages)

    def _watched(self, events: Iterable[ChatEvent]) -> Iterator[ChatEvent]:
        """Shows their statuses, and counts the time that is no part of this row's work."""
        before = time.monotonic()
        for event in events:
            now, text = time.monotonic(), event.text if isinstance(event, Status) else "Answering"
            self._waited_s += (now - before) * bool(_WAITING.match(text))
            self._runner.status, before = text, now
            yield event

    def _note_pages(self, pages: Iterable[tuple[str, int]]) -> None:
        self._ours["pages"] = self._named([{"file": file, "page": page} for file, page in pages])

    def _note_cost(self, usages: Sequence[Usage], notes: Sequence[str]) -> None:
        kinds = ("prompt_tokens", "completion_tokens")
        self._ours["usage"] = {kind: sum(getattr(each, kind) for each in usages) for kind in kinds}
        self._ours |= {"notes": list(notes)} if notes else {}

    def _named(self, value: Any) -> Any:
        """With each source's file named as the dataset names it, and not as the model was told."""
        if isinstance(value, list):
            return [self._named(each) for each in value]
        if not isinstance(value, dict):
            return value
        named = {key: self._named(each) for key, each in value.items()}
        if self._is_private and isinstance(named.get("reasons"), list):  # they quote the page
            named["reasons"] = [re.sub("(?s)“.*”", "something else", r) for r in named["reasons"]]
        for name, file in self._result.attachments.items():
            if "page" in value and file.name == value.get("file"):
                named["file"] = name
        return named

    def _attach(self) -> None:
        self._files.check_count(sum(len(turn.files) for turn in self._row.turns))
        paths = {name: self._runner.locate(name) for name in self._row.files}
        short = [name.replace("\\", "/").rpartition("/")[2] for name in paths]
        for (name, path), own_name in zip(paths.items(), short, strict=True):
            password = self._options.passwords.get(path, self._options.password)
            self._is_private |= path in self._options.passwords
            attachment = self._files.attach(path, name, password)
            pages = self._row.pages.get(name, self._options.pages)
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
        if (has_frames or has_places) and not any(map(_is_document, files.values())):
            said = [turn.with_files(shown) for turn in asked.turns]
            plan = plan_verbatim(chat.planner, chat.backend_for(model), said, options, passwords)
            yield from chat.generate(model, plan, self._action)
        else:
            messages = []
            for turn in asked.turns:
                own = tuple(files[name] for media in turn.files for name in media.names)
                is_question = turn.role == "user"
                messages.append(Message("user" if is_question else "assistant", turn.text, own))
            # Pages are searched for the question, not for the instruction after it.
            framing = Framing(asked=self._row.question, checked=self._options.mode == "direct")
            yield from chat.answer(model, messages, options, passwords, self._action, framing)

    def _reason(self, asked: Row, direct: Reply, direct_s: float) -> None:
        """The chain is not given the instruction: "answer in one word" would leave no chain."""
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
        notes = run.notes + ["The model wrote no chain, so there is no summary."] * (not run.chains)
        self._note_cost([reply.done.usage for reply in run.replies if reply.done], notes)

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
