"""Run this dataset into this file, from wherever an earlier run stopped."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vlm_demo.backends.router import ModelRouter
from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.settings import Settings
from vlm_demo.tasks.batch.datasets import Dataset
from vlm_demo.tasks.batch.metrics import DEFAULT_METRIC
from vlm_demo.tasks.batch.options import BatchOptions, deciding_settings, system_for_model
from vlm_demo.tasks.batch.output import OutputFile, locked
from vlm_demo.tasks.batch.runner import BatchRunner, Result
from vlm_demo.tasks.pace import Pace
from vlm_demo.tasks.reason.task import ReasonTask
from vlm_demo.tasks.streams import Action


@dataclass(frozen=True)
class BatchTask:
    reason: ReasonTask
    pool: ModelRouter
    settings: Settings

    @contextmanager
    def open(
        self,
        dataset: Dataset,
        options: BatchOptions,
        out: Path,
        metric: str = DEFAULT_METRIC,
        *,
        strict: bool = True,  # whether a file that was begun with other settings is refused
        system: str | None = None,  # that of a LlamaFactory template
    ) -> Iterator["BatchRun"]:
        total, notes = dataset.survey()
        with locked(out):
            decided = deciding_settings(options, self.settings, self.pool)
            decided |= {"dataset": dataset.digest(), "question": dataset.question}
            decided |= {"shard": dataset.shard} | ({} if system is None else {"template": system})
            if system is None and dataset.is_llamafactory:
                system = system_for_model(self.reason.chat.backend_for(options.model))
            dataset.system = "" if options.chat.system else system or ""
            output = OutputFile(out, dataset, options, decided, metric, strict)
            yield BatchRun(self.reason, dataset, options, output, total, notes)


class BatchRun:
    def __init__(
        self,
        task: ReasonTask,
        dataset: Dataset,
        options: BatchOptions,
        output: OutputFile,
        total: int,
        notes: list[str],
    ) -> None:
        self._task, self._dataset, self._options, self._output = task, dataset, options, output
        self.name, self.rows, self.total, self.notes = output.name, output.rows, total, notes
        self.pace = Pace(total, output.kept)
        count = output.kept + output.again + output.others
        if dataset.max_samples and count > total:
            advice = "more than --max-samples allows"
            raise InputError(f"{self.name} already has {count:,} rows, {advice}.")
        again = f"; asking {output.again:,} again" * bool(output.again)
        others = f"; keeping {output.others:,} that this run would not ask" * bool(output.others)
        told = f"{self.name} has {output.kept:,} of {total:,} rows from an earlier run"
        self.recalled = [f"{told}{again}{others}."] * bool(count)

    def advance(
        self, action: Action, at_once: int | None = None
    ) -> Generator[Status | Result, None, None]:
        """Each result is in the journal when it comes. However it ends, the file is settled."""
        options, output = self._options, self._output
        try:
            if left := self.total - self.pace.done:
                action.expect(left * options.answers_per_row, options.chat.sampling.max_tokens)
                runner = BatchRunner(self._task, options, self._dataset.locate, action)
                for event in runner.results(output.remaining(), at_once):
                    if isinstance(event, Result):
                        output.add(event)
                    self.pace.note(event)
                    yield event
        finally:
            if output.is_begun or not self.total:
                output.settle()
