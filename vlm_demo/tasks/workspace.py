"""The files that one request brings. Nothing of them outlasts it, on disk or in a cache."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.messages import Attachment, Keyring
from vlm_demo.documents.documents import Documents
from vlm_demo.media.disk import cause_of
from vlm_demo.prompt.files import OpenFile, pick_pages
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.streams import Action

_FOLDER = "requests"  # in the data folder


class Cancelled(VlmDemoError):
    def __init__(self) -> None:
        super().__init__("The request was stopped before its answer was finished.")


@dataclass(frozen=True)
class Upload:
    name: str
    read: Callable[[], Iterable[bytes]]
    pages: str | None = None
    password: str | None = field(default=None, repr=False)


class Workspace:
    """`chat` is the shared task, but finds only this workspace's files."""

    def __init__(self, shared: ChatTask, data_dir: Path, action: Action) -> None:
        self.files = shared.planner.files.apart()
        common = shared.planner.documents
        self.documents = Documents(None, common.matcher, common.is_answering)
        planner = replace(shared.planner, files=self.files, documents=self.documents)
        self.chat = replace(shared, planner=planner)
        self.passwords = Keyring(action.owner)
        self._folder = data_dir / _FOLDER / uuid.uuid4().hex
        self._action = action
        self._bytes = 0

    def check(self, messages: Sequence[Said[Upload]]) -> None:
        """Refuse what needs no file to be read."""
        most = self.chat.limits.message_chars
        for number, message in enumerate(messages, 1):
            self.files.check_count(len(message.files))
            if (length := sum(map(len, message.texts))) > most:
                raise InputError(
                    f"Message {number} has {length:,} characters, over the limit of {most:,}."
                )
            if message.files and message.role != "user":
                raise InputError(f"Message {number} has a file, which only a user's may have.")

    def receive(self, upload: Upload) -> Attachment:
        """Checks the file against the limits, without decoding it."""
        path, limits = self._folder / uuid.uuid4().hex, self.chat.limits
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("wb") as file:
                for chunk in upload.read():
                    self.check_wanted()
                    self._bytes += len(chunk)
                    if self._bytes > limits.file_bytes * limits.files:
                        raise InputError(
                            f"With {upload.name}, the request's files are over the limit of"
                            f" {limits.file_mb * limits.files:,g} MB together."
                        )
                    file.write(chunk)
        except OSError as error:
            raise VlmDemoError(f"{upload.name} could not be stored ({cause_of(error)}).") from error
        attachment = self.files.attach_unread(path, upload.name, upload.password)
        if upload.password:
            self.passwords[attachment.digest] = upload.password
        return attachment if upload.pages is None else pick_pages(attachment, upload.pages)

    def open(self, attachment: Attachment) -> OpenFile:
        return self.files.open(attachment, self.passwords)

    def check_wanted(self) -> None:
        if self._action.cancelled:
            raise Cancelled

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.documents.close()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def clear_workspaces(data_dir: Path) -> None:
    """Of a server that was killed. Only for the one that now holds the data folder."""
    shutil.rmtree(data_dir / _FOLDER, ignore_errors=True)
