"""Files that lie inside a zip or a table, and the temporary folder that they are taken out to."""

import base64
import hashlib
import re
import shutil
import tempfile
import threading
import time
import unicodedata
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

from filelock import FileLock

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import file_version
from vlm_demo.media.file import check_file_size, decoding
from vlm_demo.tasks.batch.cells import column_key, listed
from vlm_demo.tasks.resumable import explained

_PREFIX = "vlm-demo-unpacked-"
_SURELY_LOCKED_S = 60
# How JPEG, PNG, GIF, WebP, BMP and TIFF begin.
_PICTURE = re.compile(r"(?:/9j/|iVBOR|R0lGO|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{60,}={0,2}")


class Unpacked:
    """Files go by number, so no name ever becomes a path. They last as long as this object."""

    def __init__(self) -> None:
        self.paths: dict[str, Path] = {}
        self._writing = threading.Lock()

    def take_out(self, name: str, write: Callable[[BinaryIO], object]) -> Path:
        with self._writing:
            if name not in self.paths:
                path = Path(self._folder[0].name, str(len(self.paths)))
                with explained(path), path.open("wb") as file:
                    write(file)
                self.paths[name] = path
            return self.paths[name]

    @cached_property
    def _folder(self) -> tuple[tempfile.TemporaryDirectory[str], FileLock]:
        """A killed run leaves its folder behind, unlocked, for a later one to clear."""
        for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if time.time() - left.stat().st_mtime > _SURELY_LOCKED_S and not left.is_symlink():
                    with FileLock(left / "lock", 0):
                        shutil.rmtree(left)
        folder = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
        lock = FileLock(Path(folder.name, "lock"), thread_local=False)
        lock.acquire()
        return folder, lock


class Embedded(Unpacked):
    """The files in a table's cells: as bytes in Parquet, or in base64."""

    def __init__(self) -> None:
        super().__init__()
        self._digests: dict[str, bytes] = {}
        self._by_index: dict[str, list[str]] = {}

    def named(self, record: Any, number: int) -> Any:
        """The record, with a name in the place of each file."""
        if not isinstance(record, dict):
            return record
        record = {key: self._name(cell, number, key) for key, cell in record.items()}
        keys = {column_key(key): key for key in record}
        cell, index = (record.get(keys.get(key, "")) for key in ("image", "index"))
        # VLMEvalKit's cell may give the index of another row that holds the pictures.
        names, items = self._by_index.get(str(cell)) if cell else None, listed(cell)
        if items and all(isinstance(item, str) and _PICTURE.fullmatch(item) for item in items):
            # A question may point to its pictures as <image 1>, <image 2>.
            names = [f"row {number}/image {place}" for place in range(1, len(items) + 1)]
            self._by_index[str(index or "")] = names
            for name, item in zip(names, items, strict=True):
                data = b""  # if it is damaged, its row fails
                with suppress(ValueError):
                    data = base64.b64decode(item + "==")
                self._keep(name, data)
        if not names:
            return record
        # Beside a picture, image_path only says where VLMEvalKit would unpack it.
        rest = {key: value for key, value in record.items() if key != keys.get("imagepath")}
        return {"id": index, **rest, keys["image"]: names}

    def _name(self, cell: Any, number: int, column: str) -> Any:
        if isinstance(cell, list):
            return [self._name(each, number, f"{column} {n}") for n, each in enumerate(cell, 1)]
        is_file = isinstance(cell, dict) and "bytes" in cell and cell.keys() <= {"bytes", "path"}
        data, own = (cell["bytes"], cell.get("path")) if is_file else (cell, None)
        if not isinstance(data, bytes):
            return own or data
        digest, name = hashlib.sha256(data).digest(), str(own or "").strip()
        if not name or self._digests.setdefault(name, digest) != digest:
            name = f"row {number}/{column}" + f"/{name}" * bool(name)
        self._keep(name, data)
        return name

    def _keep(self, name: str, data: bytes) -> None:
        self.take_out(name, lambda file: file.write(data))


class Archive(Unpacked):
    """A zip. Each file is taken out when a row needs it, so a bad one fails only that row."""

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        super().__init__()
        file_version(path, name)
        with decoding(name):
            try:  # macOS and Linux write UTF-8 without saying so
                self._zip = zipfile.ZipFile(path, metadata_encoding="utf-8")
            except UnicodeDecodeError:
                self._zip = zipfile.ZipFile(path)
        self.name, self._limits = name, limits
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.outside: list[str] = []
        for member in self._zip.infolist():
            self._list(unicodedata.normalize("NFC", member.filename).replace("\\", "/"), member)
        if (count := len(self.members)) > limits.zip_files:
            limit = f"the limit of {limits.zip_files:,} files a zip"
            raise InputError(f"{name} holds {count:,} files, over {limit}; split it.")
        if (size := sum(each.file_size for each in self.members.values()) / 1e6) > limits.zip_mb:
            limit = f"the limit of {limits.zip_mb:,g} MB a zip"
            raise InputError(f"{name} unpacks to {size:,.6g} MB, over {limit}; split it.")

    def _list(self, name: str, member: zipfile.ZipInfo) -> None:
        path = PurePosixPath(name)
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
        if not is_inside(name):
            self.outside.append(name)
        elif path.name and not (is_hidden or name.endswith("/")):
            if (name := str(path)) in self.members:
                name = str(path.with_stem(f"{path.stem} ({len(self.members) + 1})"))
            self.members[name] = member

    def locate(self, name: str) -> Path:
        own = PureWindowsPath(unicodedata.normalize("NFC", name)).as_posix()
        if not (member := self.members.get(own)):
            raise InputError(f"{name} is not in {self.name}.")
        if member.flag_bits & 1:
            raise InputError(f"{name} is locked inside {self.name}; unpack that first.")
        check_file_size(name, member.file_size, self._limits)  # zipfile reads no more than that

        def write(file: BinaryIO) -> None:
            with decoding(name), self._zip.open(member) as source:
                shutil.copyfileobj(source, file)

        return self.take_out(own, write)


def is_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # which knows both kinds of slash
    return not (path.anchor or ".." in path.parts or "://" in name)
