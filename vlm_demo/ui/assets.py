"""The page's own files: style, script and examples."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.limits import Limits
from vlm_demo.core.settings import TabName
from vlm_demo.core.text import read_toml
from vlm_demo.history.record import data_url
from vlm_demo.media.reader import MediaReader
from vlm_demo.ui.widgets.controls import thumbnail_html
from vlm_demo.ui.widgets.markdown import plain

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, beside it in a checkout.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"
STYLES = ("style.css", "controls.css", "boards.css", "documents.css", "saved.css", "batch.css")
SCRIPTS = ("page.js", "draft.js", "keyboard.js", "documents.js", "saved.js", "batch.js")
_THUMBNAIL_PIXELS = 120_000
_FIELDS = ("file", "question", "thumbnail", "answer", "schema")


@dataclass(frozen=True)
class Example:
    file: Path
    thumbnail: Path
    question: str
    answer: str | None  # what a right answer contains; tests check it, and the page never shows it
    schema: Path | None = None  # the fields that Batch reads


def load_examples(tab: str, listing: Path | None = None) -> list[Example]:
    """`listing` is an operator's examples.toml, which replaces ours on every tab."""
    listing = listing or ASSETS / "examples" / "examples.toml"
    tables = read_toml(listing)
    for name, entries in tables.items():
        if name not in get_args(TabName) or not isinstance(entries, list):
            raise InputError(
                f"{listing} has “{name}”, but each example must start with its tab's name in"
                " double brackets, such as [[chat]]."
            )
    return [
        _example(entry, listing.parent, f"[[{tab}]] number {number} in {listing}")
        for number, entry in enumerate(tables.get(tab, []), 1)
    ]


def _example(entry: object, folder: Path, where: str) -> Example:
    if not (isinstance(entry, dict) and entry.get("file") and entry.get("question")):
        raise InputError(f"{where} needs a file and a question.")
    for name, value in entry.items():
        if name not in _FIELDS:
            raise InputError(f"{where} has “{name}”, which is none of {', '.join(_FIELDS)}.")
        if not isinstance(value, str):
            raise InputError(f"{where} needs quotation marks round its {name}.")
    file = folder / entry["file"]
    thumbnail = folder / entry["thumbnail"] if "thumbnail" in entry else file
    schema = folder / entry["schema"] if "schema" in entry else None
    for path in filter(None, (file, thumbnail, schema)):
        if not path.is_file():
            raise InputError(f"{where} names {path}, which is not a file.")
    return Example(file, thumbnail, entry["question"], entry.get("answer"), schema)


def welcome_html(heading: str, invitation: str, examples: Sequence[Example]) -> str:
    with closing(MediaReader(Limits())) as reader:
        cards = "".join(
            f'<button type="button" class="example">{thumbnail_html(_inline(example, reader))}'
            f"<span>{plain(example.question)}</span></button>"
            for example in examples
        )
    return (
        f'<div class="welcome"><h2>{heading}</h2><p>{invitation}</p>'
        f'<div class="example-cards">{cards}</div></div>'
    )


def _inline(example: Example, reader: MediaReader) -> str | None:
    """An operator's example may be a large photo, or a PDF with no thumbnail of its own."""
    try:
        image = reader.open(example.thumbnail, example.thumbnail.name).picture(1, _THUMBNAIL_PIXELS)
    except VlmDemoError:
        return None
    return data_url(image)
