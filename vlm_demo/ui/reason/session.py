"""One visitor's reasoning run, and the versions of it that came before their changes."""

from dataclasses import replace

from vlm_demo.core.messages import Message
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.reasoning.run import ReasonRun
from vlm_demo.ui.cards import FileCard
from vlm_demo.ui.visitor import Visitor

_VERSIONS_KEPT = 10


class ReasonSession(Visitor):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.current: ReasonRun | None = None
        self.earlier: list[ReasonRun] = []
        self.seen: dict[str, str] = {}  # "What the model saw", by column

    def question(self, text: str, cards: list[FileCard]) -> Message:
        """New files replace the last question's; with none, those are asked about again."""
        self.tray.sent = cards or self.tray.sent
        return Message("user", text, self.tray.attachments(self.tray.sent))

    def start(self, run: ReasonRun) -> None:
        self.current, self.earlier, self.seen = run, [], {}

    def revise(self, run: ReasonRun) -> None:
        """A version that was never summarised is only a step on the way to the next one."""
        old = self.current
        if old and (old.summary or not self.earlier):
            self.earlier = [*self.earlier, old][-_VERSIONS_KEPT:]
        elif old and run.summary:
            run = replace(run, origin=f"{old.origin}, then {run.origin.lower()}")
        self.current = run

    def settle(self) -> None:
        if self.current:
            self.current.stop()

    def clear(self) -> None:
        super().clear()
        self.current, self.earlier, self.seen = None, [], {}
