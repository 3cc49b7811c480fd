"""The page's own files: style, script and examples."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, beside it in a checkout.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"
STYLES = ("style.css", "boards.css", "documents.css")
SCRIPTS = ("page.js", "documents.js")


@dataclass(frozen=True)
class Example:
    file: Path
    thumbnail: Path
    question: str
    answer: str | None  # what a right answer contains; tests check it, and the page never shows it


def load_examples(tab: str) -> list[Example]:
    folder = ASSETS / "examples"
    listing = tomllib.loads((folder / "examples.toml").read_text(encoding="utf-8"))
    return [
        Example(
            folder / entry["file"],
            folder / entry.get("thumbnail", entry["file"]),
            entry["question"],
            entry.get("answer"),
        )
        for entry in listing[tab]
    ]
