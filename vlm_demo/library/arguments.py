"""Files and pages as a program gives them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from vlm_demo.core.errors import InputError

FilePath = str | os.PathLike[str]
Pages = str | int | Sequence[int]


def paths_of(files: object) -> list[Path]:
    several = isinstance(files, Iterable) and not isinstance(files, str | bytes)
    paths = []
    for file in files if several else [files]:  # type: ignore[attr-defined]
        if not isinstance(file, str | os.PathLike):
            raise InputError(f"A file must be given by its path, not as {type(file).__name__}.")
        if "://" in str(file):
            raise InputError(f"{file} is an address: download it and give its path.")
        paths.append(Path(file).expanduser())
    return paths


def page_range(pages: Pages | None) -> str | None:
    if pages is None or pages == "auto":
        return None
    return str(pages) if isinstance(pages, str | int) else ",".join(map(str, pages))
