"""One row put to the model, and the line of output that it becomes."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from vlm_demo.core.errors import InputError, ModelError, VlmDemoError
from vlm_demo.core.events import Done, Status, Text
from vlm_demo.core.keyring import Keyring
from vlm_demo.core.messages import Attachment, Message
from vlm_demo.prompt.files import pick_pages
from vlm_demo.prompt.planning import Framing, Plan
from vlm_demo.prompt.verbatim import Shown, plan_verbatim
from vlm_demo.tasks.batch.choices import ASK_FOR_A_LETTER
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.batch.fields import LONGEST_VALUE, read_fields
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.rows import Media, Row, names_in
from vlm_demo.tasks.reason.answers import short_answer
from vlm_demo.tasks.reason.chain import format_chain
from vlm_demo.tasks.reason.run import ReasonRun
from vlm_demo.tasks.reason.task import ReasonOptions, ReasonTask, new_run
from vlm_demo.tasks.reply import ChatEvent, Reply
from vlm_demo.tasks.resumable import Record
from vlm_demo.tasks.streams import Action


@dataclass
class Result:
    source: Row
    row: Record  # as it is written
    attachments: dict[str, Attachment] = field(default_factory=dict)  # by their names in the row
    pages: dict[str, int] = field(default_factory=dict)  # the first that was read of each file
    error: VlmDemoError | None = None


@dataclass
class Asking:
    """One attempt at one row. `result` holds as much as was done, even after a failure."""

    task: ReasonTask
    row: Row
    locate: Locate
    options: BatchOptions
    action: Action
    report: Callable[[str], None]
    is_with_model: bool = False  # a failure now may be the model's fault and not the row's

    def __post_init__(self) -> None:
        row = self.row
        # The row has its own store and decoded pictures, so that nothing of its files outlasts it.
        shared = self.task.chat
        self._files = shared.planner.files.apart()
        self._chat = replace(shared, planner=replace(shared.planner, files=self._files))
        self.task = replace(self.task, chat=self._chat)
        self._chat_options = self.options.chat_for(row.system)
        self._passwords = Keyring(self.action.owner)
        self.result = Result(
            row,
            {
                "id": row.id,
                "prompt": row.question,
                "predict": "",
                **row.columns,
                **({"options": dict(row.options)} if row.options else {}),
                **dict.fromkeys(self.options.fields),
            },
        )

    def ask(self) -> None:
        if self.row.problem:
            raise InputError(self.row.problem)
        asked = self.row.followed_by(
            self.options.addition or ASK_FOR_A_LETTER * bool(self.row.options)
        )
        for text in filter(None, (turn.text for turn in asked.turns)):
            self._chat.check(text, self._chat_options)
        self._attach()
        direct, seconds = self._follow(self._direct(asked))
        if self.action.cancelled:
            return
        answer, line = direct.answer(), self.result.row
        line["finish_reason"] = answer.finish_reason
        self.result.pages = {p.file: p.page for p in reversed(answer.pages) if p.time_s is None}
        notes = list(answer.notes)
        if self.options.mode == "reason":
            notes = self._reason(asked, direct, seconds)
        else:
            line["predict"] = answer.text
        self.is_with_model = False
        if self.options.fields:
            values = read_fields(answer.text, self.options.fields, answer.finish_reason == "length")
            line.update(values)
            notes += [
                f"{name} was cut at {LONGEST_VALUE} characters."
                for name, value in values.items()
                if isinstance(value, str) and len(value) == LONGEST_VALUE
            ]
        if notes:
            line["notes"] = notes

    def _attach(self) -> None:
        self._files.check_count(sum(len(turn.files) for turn in self.row.turns))
        pages = self.options.pages
        paths = {name: self.locate(name) for name in self.row.files}
        short = [_last_part(name) for name in paths]
        for name, path in paths.items():
            password = self.options.passwords.get(path, self.options.password)
            attachment = self._files.attach(path, name, password)
            # The model is told a file's own name, as in any chat, unless two have the same.
            if short.count(_last_part(name)) == 1:
                attachment = replace(attachment, name=_last_part(name))
            if pages is not None and (attachment.kind == "pdf" or attachment.page_count > 1):
                attachment = pick_pages(attachment, pages)
            if password and attachment.kind == "pdf":
                self._passwords[attachment.digest] = password
            self.result.attachments[name] = attachment

    def _direct(self, asked: Row) -> Iterable[ChatEvent]:
        model, attachments = self.options.model, self.result.attachments
        if _is_verbatim(asked, attachments):
            said = [turn.with_files(self._shown) for turn in asked.turns]
            planner, backend = self._chat.planner, self._chat.backend_for(model)
            plan = plan_verbatim(planner, backend, said, self._chat_options, self._passwords)
        else:
            messages = [
                Message("user", turn.text, tuple(attachments[name] for name in names_in(turn)))
                if turn.role == "user"
                else Message("assistant", turn.text)
                for turn in asked.turns
            ]
            # Pages are searched for the question, not for the instruction after it.
            framing = Framing(asked=self.row.question or " ".join(self.options.fields))
            planned = yield from self._chat.plan(
                model, messages, self._chat_options, self._passwords, self.action, framing
            )
            if planned is None:
                return
            plan = planned
        self.result.row["prompt"] = plan.prepared.prompt
        self.is_with_model = True
        yield from self._chat.generate(model, plan, self.action)

    def _shown(self, media: Media) -> Shown:
        files = tuple(self.result.attachments[name] for name in media.names)
        return files if media.is_frames else files[0]

    def _follow(self, events: Iterable[ChatEvent]) -> tuple[Reply, float]:
        """The reply and its seconds, without the wait for the model to load."""
        reply, first_text_at, seconds = Reply(self.options.model), None, 0.0
        for event in events:
            reply.apply(event)
            if isinstance(event, Plan):  # a smaller one, if a server found the first too long
                self.result.row["prompt"] = event.prepared.prompt
            elif isinstance(event, Status):
                self.report(event.text)
            elif isinstance(event, Text | Done):
                first_text_at = first_text_at or time.monotonic()
                seconds = time.monotonic() - first_text_at
                self.report("Answering")
        if reply.done and reply.done.finish_reason == "cancelled" and not self.action.cancelled:
            raise ModelError(f"{reply.model} stopped before it had answered.")
        return reply, seconds + (reply.done.timings.first_token_s if reply.done else 0)

    def _reason(self, asked: Row, direct: Reply, direct_s: float) -> list[str]:
        """Fills in the row, and returns its notes.

        The chain is not given the instruction: "answer in one word" would leave no chain.
        """
        own, started = self.options, time.monotonic()
        options = ReasonOptions(
            own.model, own.models[-1], self._chat_options, own.prompts, self._passwords
        )
        question = _as_one_message(self.row, self.result.attachments)
        run = new_run(question, options, own.chains)
        summary, run.summary, run.direct = run.summary, None, direct
        self._advance(run, options, "Reasoning")
        # Without a chain, reasoning has lost this row. As a failure it would leave the scores.
        if run.chains:
            run.question, run.summary = _as_one_message(asked, self.result.attachments), summary
            self._advance(run, options, "Summarising")
            run.question = question
        chains = (
            "\n".join(filter(None, [format_chain(c.steps), c.answer and f"Answer: {c.answer}"]))
            for c in run.chains
        )
        self.result.row.update(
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
        for _ in self.task.advance(run, options, self.action):
            self.report(status)
        if failure := next((reply.error for reply in run.replies if reply.error), None):
            raise failure

    def failed(self, error: VlmDemoError) -> Result:
        self.result.row["error"], self.result.error = str(error), error
        return self.result


def _is_verbatim(row: Row, attachments: Mapping[str, Attachment]) -> bool:
    """One file with one question goes as in any chat, and so does a document with its pages."""
    if any(file.kind == "pdf" or file.page_count > 1 for file in attachments.values()):
        return False
    has_frames = any(media.is_frames for turn in row.turns for media in turn.files)
    return has_frames or (row.is_placed and (len(row.turns) > 1 or len(row.files) > 1))


def _last_part(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def _as_one_message(row: Row, attachments: Mapping[str, Attachment]) -> Message:
    """Reasoning takes one question, so earlier turns are quoted ahead of it."""
    earlier = "".join(f"{turn.role.title()}: {turn.text}\n" for turn in row.turns[:-1])
    return Message("user", f"{earlier}\n{row.question}".strip(), tuple(attachments.values()))
