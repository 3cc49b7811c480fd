"""One file's pages, each on disk before the next begins, for the command and the page alike."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from vlm_demo.core.events import Status
from vlm_demo.core.messages import Attachment
from vlm_demo.tasks.resumable import Journal
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.transcribe.result import PageResult, TranscribeOptions
from vlm_demo.tasks.transcribe.task import Transcriber


class PageJournal(Journal):
    def __init__(self, path: Path, digest: str, password: str | None = None) -> None:
        """With a locked file's `password`, its pages are encrypted, and take that to be read."""
        super().__init__(path)
        self._digest, self._cipher = digest, None
        if password:
            secret = password.encode(errors="replace")
            key = hashlib.scrypt(secret, salt=digest.encode(), n=2**14, r=8, p=5, dklen=32)
            self._cipher = Fernet(base64.urlsafe_b64encode(key))

    def pages(self, fingerprint: str = "") -> dict[int, PageResult]:
        """The latest of each, among those that were made with these options, or with any."""
        pages = {}
        for key, record in self:
            with suppress(InvalidToken):  # a PDF can have two passwords
                if "sealed" in record and self._cipher:
                    record = json.loads(self._cipher.decrypt(record["sealed"]))
                if key.startswith(f"{self._digest}/{fingerprint}") and "page" in record:
                    pages[record["page"]] = PageResult(**record)
        return pages

    def numbers(self) -> set[int]:
        """Of the pages that it holds, even encrypted."""
        return {int(key.rpartition("/")[2]) for key, _ in self}

    def transcribe(
        self,
        transcriber: Transcriber,
        picked: Attachment,
        options: TranscribeOptions,
        passwords: Mapping[str, str],
        action: Action,
    ) -> Iterator[Status | PageResult]:
        prefix = f"{self._digest}/{transcriber.fingerprint(options)}"
        for event in transcriber.pages(picked, options, passwords, action):
            if isinstance(event, PageResult):
                record = asdict(event)
                if self._cipher:
                    record = {"sealed": self._cipher.encrypt(json.dumps(record).encode()).decode()}
                self.add(f"{prefix}/{event.page}", record)
            yield event
