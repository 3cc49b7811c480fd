"""Transcribe files into a folder, continuing where an earlier run stopped."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal

from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment
from vlm_demo.media.disk import cause_of
from vlm_demo.media.page_ranges import format_pages
from vlm_demo.tasks.resumable import Journal, explained, write_whole
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.journal import PageJournal
from vlm_demo.tasks.transcribe.result import (
    PageResult,
    TranscribeOptions,
    as_dolma,
    as_markdown,
    undated,
)
from vlm_demo.tasks.transcribe.task import Transcriber, is_current

Format = Literal["markdown", "dolma"]

_STATE = ".vlm-demo"
_LONGEST_STEM = 230  # bytes; a name may have 255
_LONGEST_RANGE = 24  # characters of it that may list pages


@dataclass(frozen=True)
class Written:
    path: Path | None  # None if no page could be read
    results: list[PageResult]
    resumed: int  # pages that an earlier run made
    notes: list[str]  # the file's own, and why the path is not the usual one


class OutputFolder:
    def __init__(self, path: Path, file_format: Format, page_markers: bool = False) -> None:
        self._path = path
        self._format = file_format
        self._page_markers = page_markers
        self._state = path / _STATE
        try:
            self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{path} cannot be used as a folder ({cause_of(error)}); choose another --out."
            ) from error
        with suppress(OSError):  # some file systems have no modes
            self._state.chmod(0o700)

    def transcribe(
        self,
        transcriber: Transcriber,
        source: Path,
        attachment: Attachment,
        options: TranscribeOptions,
        password: str | None,
        report: Callable[[str], None],
    ) -> Written:
        passwords = {attachment.digest: password} if password else {}
        stem = next(self._stems_for(source)).casefold()
        journal = PageJournal(self._state / f"{stem}.pages", attachment.digest)
        saved = journal.pages(transcriber.fingerprint(options)).values()
        done = {result.page: result for result in saved if is_current(result)}
        numbers = attachment.pages or range(1, attachment.page_count + 1)
        if remaining := tuple(number for number in numbers if number not in done):
            picked = replace(attachment, pages=remaining)
            for event in journal.transcribe(transcriber, picked, options, passwords, Action()):
                if isinstance(event, Status):
                    report(f"{attachment.name}: {event.text}")
                else:
                    done[event.page] = event
        results = [done[number] for number in numbers]
        notes = list(transcriber.notes(attachment, passwords))
        path = self._write(source, results, attachment.page_count, notes)
        # Pages outside a picked range are the progress of a longer run.
        has_others = any(page not in numbers for page in done)
        is_complete = all(result.finished for result in results) and not has_others
        if is_complete and password and transcriber.is_locked(attachment):
            journal.delete()
        return Written(path, results, len(numbers) - len(remaining), notes)

    def _write(
        self, source: Path, results: list[PageResult], page_count: int, notes: list[str]
    ) -> Path | None:
        if all(result.error and not result.markdown for result in results):
            return None
        if self._format == "dolma":
            text = as_dolma(str(source), results)
        else:
            text = as_markdown(results, self._page_markers)
        digest = self._digest(text.encode(errors="replace"))
        pages = [result.page for result in results if not result.error]
        path = self._place(source, digest, pages, page_count, notes)
        ours = self._written_to(path)
        pages = sorted({*pages, *ours.records.get(digest, {}).get("pages", [])})
        # The record comes first, so that no kill leaves a file of ours that we do not know.
        if ours.records.get(digest) != {"pages": pages}:
            ours.add(digest, {"pages": pages})
        if self._digest_of(path) != digest:
            write_whole(path, text)
        return path

    def _place(
        self, source: Path, digest: str, pages: list[int], page_count: int, notes: list[str]
    ) -> Path:
        """The first name that is free, holds this text, or holds ours with no other pages."""
        suffix = "jsonl" if self._format == "dolma" else "md"
        stems, spared, fuller = self._stems_for(source), None, None
        while True:
            path = self._path / f"{next(stems)}.{suffix}"
            found = self._digest_of(path)
            if found == digest or not os.path.lexists(path):
                break
            record = self._written_to(path).records.get(found)
            if record is None:
                spared = spared or path
            elif all(page > page_count for page in {*record["pages"]} - {*pages}):
                break
            elif fuller is None:
                fuller, stems = path, self._stems_for(source, _label(pages))
        if spared:
            cause = "was edited or is not from this command"
            notes.append(f"{spared} {cause}, so it is kept; the transcript is in {path}.")
        if fuller:
            notes.append(f"{fuller} has other pages, so it is kept; these are in {path}.")
        return path

    def _written_to(self, path: Path) -> Journal:
        """The pages in each text that we have written there, by its digest."""
        return Journal(self._state / f"{path.name.casefold()}.written")

    def _digest(self, content: bytes) -> str:
        return hashlib.sha256(undated(content) if self._format == "dolma" else content).hexdigest()

    def _digest_of(self, path: Path) -> str:
        """Empty for anything but a readable file."""
        try:
            return self._digest(path.read_bytes()) if path.is_file() else ""
        except OSError:
            return ""

    def _stems_for(self, source: Path, label: str = "") -> Iterator[str]:
        """The input's own, then with numbers; none that another input has had in this folder."""
        own = os.fsdecode(os.fsencode(source.stem)[: _LONGEST_STEM - len(label)]) + label
        owner = os.fsencode(source.resolve())
        stems = (own if number == 1 else f"{own}-{number}" for number in count(1))
        return (stem for stem in stems if self._claim(stem, owner))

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


def _label(pages: list[int]) -> str:
    listed = format_pages(sorted(pages)).replace("–", "-").replace(" ", "")
    return f".pages-{listed}" if 0 < len(listed) <= _LONGEST_RANGE else ".part"
