"""Pictures that a table holds in its cells as base64, as VLMEvalKit's tables do."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlm_demo.tasks.batch.shapes import column_key, listed
from vlm_demo.tasks.resumable import explained

# How JPEG, PNG, GIF, WebP, BMP and TIFF begin.
_PICTURE = re.compile(r"(?:/9j/|iVBOR|R0lGO|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{60,}={0,2}")


class EmbeddedPictures:
    """Keeps them as temporary files, so that a row names them as it would any other."""

    def __init__(self) -> None:
        self._paths: dict[str, Path] = {}
        self._by_index: dict[str, list[str]] = {}

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="vlm-demo-")

    def locate(self, name: str, otherwise: Callable[[str], Path]) -> Path:
        return self._paths.get(name) or otherwise(name)

    def named(self, record: Any, number: int) -> Any:
        """With names for its pictures. Its cell may give the index of a row that has the same."""
        if not isinstance(record, dict) or not record.get("image"):
            return record
        cell = record["image"]
        names = self._by_index.get(str(cell))
        items = listed(cell)
        if items and all(isinstance(item, str) and _PICTURE.fullmatch(item) for item in items):
            # A question may point to its pictures as <image 1>, <image 2>.
            names = [f"row {number}/image {place}" for place in range(1, len(items) + 1)]
            for name, item in zip(names, items, strict=True):
                self._keep(name, item)
            self._by_index[str(record.get("index", ""))] = names
        if not names:
            return record
        # Beside a picture, image_path only says where VLMEvalKit would unpack it.
        rest = {key: value for key, value in record.items() if column_key(key) != "imagepath"}
        return {"id": record.get("index"), **rest, "image": names}

    def _keep(self, name: str, text: str) -> None:
        if name not in self._paths:
            path = Path(self._folder.name, str(len(self._paths)))
            with explained(path), path.open("wb") as file, suppress(ValueError):
                file.write(base64.b64decode(text + "=="))  # a damaged one fails with its row
            self._paths[name] = path
