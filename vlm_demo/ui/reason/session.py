"""One visitor's reasoning run, and the versions of it that came before their changes."""

from dataclasses import replace

from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.history.record import Record
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reasoning.report import reason_record
from vlm_demo.tasks.reasoning.run import ReasonRun
from vlm_demo.tasks.reply import Reply, settings_json
from vlm_demo.tasks.saving.forms import Json, read_run, read_settings, write_run
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.saved.seen import read_seen, write_seen
from vlm_demo.ui.saved.work import Contestant, SavedWork

_VERSIONS_KEPT = 10


class ReasonSession(SavedWork):
    kind = "reason"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.current: ReasonRun | None = None
        self.earlier: list[ReasonRun] = []
        self.seen: dict[str, str] = {}  # "What the model saw", by column
        self.options = ChatOptions()

    def question(self, text: str, cards: list[FileCard]) -> Message:
        """New files replace the last question's; with none, those are asked about again."""
        self.tray.sent = cards or self.tray.sent
        return Message("user", text, self.tray.attachments(self.tray.sent))

    def start(self, run: ReasonRun, cards: list[FileCard], options: ChatOptions) -> None:
        """Each question is saved by itself, since it takes the last one's place on the page."""
        self.forget_entry()
        run.question = self.question(run.question.text, cards)
        self.current, self.earlier, self.seen, self.options = run, [], {}, options

    def revise(self, run: ReasonRun, options: ChatOptions) -> None:
        """A version that was never summarised is only a step on the way to the next one."""
        old = self.current
        if old and (old.summary or not self.earlier):
            self.earlier = [*self.earlier, old][-_VERSIONS_KEPT:]
        elif old and run.summary:
            run = replace(run, origin=f"{old.origin}, then {run.origin.lower()}")
        self.current, self.options = run, options

    def settle(self) -> None:
        if self.current:
            self.current.stop()

    def empty(self) -> None:
        self.current, self.earlier, self.seen = None, [], {}

    def _runs(self) -> list[ReasonRun]:
        return [*self.earlier, self.current] if self.current else []

    def questions(self) -> list[Message]:
        return [run.question for run in self._runs()]

    def replies(self) -> list[Reply]:
        return self.current.replies if self.current else []

    def last_used(self) -> list[Contestant]:
        return [(self.current.direct.model, self.options)] if self.current else []

    def record(self) -> Record:
        *earlier, current = self._runs()
        findings = {
            column: self.findings(reply, self.seen.get(column, ""), current.question)
            for column, reply in (("direct", current.direct), ("summary", current.summary))
            if reply
        }
        return reason_record(current, earlier, findings)

    def write(self) -> Json:
        return {
            "versions": [write_run(run) for run in self._runs()],
            "files": self.write_cards(self.tray.sent),
            "settings": settings_json(self.options),
            "seen": {column: write_seen(seen) for column, seen in self.seen.copy().items()},
        }

    def read(self, body: Json) -> None:
        *self.earlier, self.current = map(read_run, body["versions"])
        self.read_cards(body["files"])
        self.options = read_settings(body["settings"])
        self.seen = {column: read_seen(form) for column, form in body["seen"].items()}
