"""Transcribe files into a folder, continuing where an earlier run stopped."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment
from vlm_demo.media.disk import cause_of
from vlm_demo.tasks.resumable import Journal, Record, explained, resume, write_whole
from vlm_demo.tasks.streams import Cancellation
from vlm_demo.tasks.transcribing.export import as_dolma, as_markdown
from vlm_demo.tasks.transcribing.result import PageResult, TranscribeOptions
from vlm_demo.tasks.transcribing.task import Transcriber

Format = Literal["markdown", "dolma"]

_STATE = ".vlm-demo"
_LONGEST_STEM = 230  # bytes; a name may have 255


@dataclass(frozen=True)
class Written:
    path: Path | None  # None if no page could be read
    results: list[PageResult]
    resumed: int  # pages that an earlier run made


class OutputFolder:
    def __init__(self, path: Path, file_format: Format) -> None:
        self._path = path
        self._format = file_format
        self._state = path / _STATE
        try:
            self._state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{path} cannot be used as a folder ({cause_of(error)}); choose another --out."
            ) from error

    def transcribe(
        self,
        transcriber: Transcriber,
        source: Path,
        attachment: Attachment,
        options: TranscribeOptions,
        password: str | None,
        report: Callable[[str], None],
    ) -> Written:
        prefix = f"{attachment.digest}/{transcriber.fingerprint(options)}/"
        passwords = {attachment.digest: password} if password else {}

        def work(remaining: dict[str, int]) -> Iterator[tuple[str, Record]]:
            picked = replace(attachment, pages=tuple(remaining.values()))
            for event in transcriber.pages(picked, options, passwords, Cancellation()):
                if isinstance(event, Status):
                    report(f"{attachment.name}: {event.text}")
                else:
                    yield f"{prefix}{event.page}", event.to_record()

        stem = self._stem_for(source)
        numbers = attachment.pages or range(1, attachment.page_count + 1)
        pages = {f"{prefix}{number}": number for number in numbers}
        journal = Journal(self._state / f"{stem.casefold()}.pages")
        done = list(resume(journal, pages, work, lambda r: PageResult.from_record(r).finished))
        results = [PageResult.from_record(record) for record, _ in done]
        return Written(self._write(stem, source, results), results, sum(old for _, old in done))

    def _write(self, stem: str, source: Path, results: list[PageResult]) -> Path | None:
        if all(result.error for result in results):
            return None
        if self._format == "dolma":
            path, text = self._path / f"{stem}.jsonl", as_dolma(str(source), results)
        else:
            path, text = self._path / f"{stem}.md", as_markdown(results)
        write_whole(path, text)
        return path

    def _stem_for(self, source: Path) -> str:
        """The input's own, or with a number if another input has ever had that in this folder."""
        own = os.fsdecode(os.fsencode(source.stem)[:_LONGEST_STEM])
        owner = os.fsencode(source.resolve())
        stems = (own if number == 1 else f"{own}-{number}" for number in count(1))
        return next(stem for stem in stems if self._claim(stem, owner))

    def _claim(self, stem: str, owner: bytes) -> bool:
        """Without case, as some file systems have none; exclusive, as another run may be here."""
        path = self._state / f"{stem.casefold()}.source"
        with explained(path):
            try:
                with path.open("xb") as file:
                    file.write(owner)
            except FileExistsError:
                return path.read_bytes() == owner
        return True
