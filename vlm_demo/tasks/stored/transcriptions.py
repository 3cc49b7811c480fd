"""A transcription made in the page: its files, and a journal of each one's pages."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment, Keyring
from vlm_demo.tasks.batch.datasets import and_more
from vlm_demo.tasks.pace import Pace
from vlm_demo.tasks.stored.job import Job, explain
from vlm_demo.tasks.stored.shelf import Shelf
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.journal import PageJournal
from vlm_demo.tasks.transcribe.result import MethodChoice, PageResult, TranscribeOptions

_FILES = TypeAdapter(list[Attachment])


class StoredTranscription(Job):
    kind = "transcribe"

    def __init__(self, shelf: Shelf, owner: str, entry_id: str, body: Mapping[str, Any]) -> None:
        super().__init__(shelf, owner, entry_id, body)
        self.files = _FILES.validate_python(body["files"])
        self.method: MethodChoice = body["method"]
        self.model: str = body["model"]
        self.notes: dict[str, list[str]] = dict(body.get("notes", {}))  # each file's own, by digest
        self.pace = Pace(0)
        self._pages: dict[tuple[str, str | None], dict[int, PageResult]] = {}
        self._reading: tuple[Attachment, Action] | None = None

    @classmethod
    def begin(
        cls,
        shelf: Shelf,
        files: Sequence[Attachment],
        method: MethodChoice,
        model: str,
        passwords: Keyring,
    ) -> Self:
        body = {"files": list(map(asdict, files)), "method": method, "model": model}
        title = and_more(files[0].name, len(files))
        job = shelf.new_job(cls, passwords.owner, title, body, _working_copies(shelf, files))
        job.start(passwords)
        return job

    def digests(self) -> set[str]:
        return {file.digest for file in self.files}

    def fetch_files(self) -> None:
        """The working copies expire."""
        store, history = self.shelf.host.files.store, self.shelf.history
        for file in self.files:
            try:
                store.path(file.digest, file.name)
            except InputError:
                if history.holds(file.digest):  # or whoever opens it will report that
                    store.add(history.path(file.digest), file.name)

    def pages(self, file: Attachment, passwords: Mapping[str, str]) -> dict[int, PageResult]:
        """All that have been read, picked or not. A locked file's take its password."""
        key = file.digest, passwords.get(file.digest)
        if key not in self._pages:
            self._pages.setdefault(key, self._journal(file, passwords).pages())
        return self._pages[key]

    def remaining(self, file: Attachment, passwords: Mapping[str, str]) -> tuple[int, ...]:
        """The picked pages that are still to do, or worth another try."""
        read = self.pages(file, passwords)
        return tuple(page for page in wanted(file) if not (page in read and read[page].finished))

    def take_up(
        self, files: Sequence[Attachment], method: MethodChoice, model: str, passwords: Keyring
    ) -> None:
        """With the files, picks and method that the page has now."""
        with self.shelf.lock:
            self.check_startable()
            self.method, self.model = method, model
            self._hold(files, _working_copies(self.shelf, files))
            self.start(passwords)

    def drop(self, digest: str) -> None:
        """End the work on one file."""
        with self.shelf.lock:
            if self._reading and self._reading[0].digest == digest:
                self._reading[1].cancel()
            self._hold([file for file in self.files if file.digest != digest], {})

    def _hold(self, files: Sequence[Attachment], new: Mapping[str, Path | None]) -> None:
        """Any other file stays in the entry with the pages that it has, and is read no further."""
        digests, left = {file.digest for file in files}, []
        for file in self.files:
            if file.digest not in digests and (read := self._journal(file, {}).numbers()):
                left.append(replace(file, pages=tuple(sorted(read))))
        self.files = [*left, *files]
        self._write(new)

    def _write(self, new: Mapping[str, Path | None]) -> None:
        body = {"files": list(map(asdict, self.files)), "method": self.method, "model": self.model}
        self._save(body | {"notes": self.notes}, dict.fromkeys(self.digests()) | dict(new))

    def _journal(self, file: Attachment, passwords: Mapping[str, str]) -> PageJournal:
        path = self.folder / f"{file.digest}.pages"
        return PageJournal(path, file.digest, passwords.get(file.digest))

    def _work(self, action: Action) -> Generator[Status | bool, None, None]:
        """One file after another. A file that fails leaves the rest to go on."""
        self._check_offered([self.model])
        self.fetch_files()
        chat, files = self.shelf.host.settings.chat_options, self.files
        options = TranscribeOptions(self.method, self.model, chat)
        left = sum(len(self.remaining(file, self._passwords)) for file in files)
        self.pace = Pace(left)
        action.expect(left, chat.sampling.max_tokens)
        for file in files:
            with action.part() as part:
                self._reading = file, part
                try:
                    if file in self.files and not part.cancelled:
                        yield from self._read(file, options, part)
                except VlmDemoError as error:
                    self.problem = f"{self.problem} {explain(error)}".strip()

    def _read(
        self, file: Attachment, options: TranscribeOptions, action: Action
    ) -> Generator[Status | bool, None, None]:
        transcriber, passwords = self.shelf.host.transcriber, self._passwords
        if not (pages := self.remaining(file, passwords)):
            return
        if notes := list(transcriber.notes(file, passwords)):
            with self.shelf.lock:
                self.notes[file.digest] = notes
                self._write({})
        journal, picked = self._journal(file, passwords), replace(file, pages=pages)
        for event in journal.transcribe(transcriber, picked, options, passwords, action):
            self.pace.note(event)
            if isinstance(event, PageResult):
                self.pages(file, passwords)[event.page] = event
            yield event if isinstance(event, Status) else event.finished


def wanted(file: Attachment) -> Sequence[int]:
    return file.pages or range(1, file.page_count + 1)


def _working_copies(shelf: Shelf, files: Sequence[Attachment]) -> dict[str, Path | None]:
    return {file.digest: shelf.host.files.store.path(file.digest, file.name) for file in files}
