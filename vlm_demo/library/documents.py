"""`vlm_demo.extract`, `search` and `transcribe`. They share their models until `close`."""

import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError

from vlm_demo.core.errors import InputError
from vlm_demo.core.events import Usage
from vlm_demo.core.messages import Attachment
from vlm_demo.core.options import ChatOptions
from vlm_demo.core.settings import Settings, load_settings
from vlm_demo.library.arguments import FilePath, Pages, page_range, paths_of
from vlm_demo.prompt.page_search import FoundPages, PageSearch
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.extract import task as extraction
from vlm_demo.tasks.extract.fields import Field, parse_fields
from vlm_demo.tasks.extract.schema import from_schema, nested, read_schema
from vlm_demo.tasks.reply import PageUsed
from vlm_demo.tasks.streams import Action, result_of
from vlm_demo.tasks.transcribe.result import (
    MethodChoice,
    PageResult,
    TranscribeOptions,
    as_markdown,
)

Fields = FilePath | Sequence[str] | Mapping[str, Any] | type[BaseModel]

# These need no runtime of their own, which would load its own copy of the model.
_OF_ONE_CALL = ("detail", "system", "max_tokens", "temperature", "top_p", "seed", "pictures_only")
_runtimes: dict[Settings, Runtime] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Extracted:
    values: dict[str, Any]  # in the shape of the schema; None for what the document lacks
    details: dict[str, dict[str, Any]]  # each field's value, text, file, page, box and confidence
    pages: tuple[PageUsed, ...]
    notes: tuple[str, ...]
    usage: Usage
    _shape: type[BaseModel] | None = field(default=None, repr=False)

    @property
    def parsed(self) -> Any:
        """An instance of the pydantic model that gave the fields, or None without one."""
        if self._shape is None:
            return None
        with suppress(ValidationError):
            return self._shape.model_validate_json(json.dumps(self.values))
        try:  # a field that cannot be None may have a default
            return self._shape.model_validate_json(json.dumps(_found(self.values)))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise InputError(
                f"The document's values do not make a {self._shape.__name__} ({'; '.join(faults)})."
                " What was read is in `values`."
            ) from error


@dataclass(frozen=True)
class Transcript:
    markdown: str
    pages: tuple[PageResult, ...]
    notes: tuple[str, ...]  # the file's own, and why any page failed


def extract(
    files: FilePath | Sequence[FilePath],
    fields: Fields,
    *,
    model: FilePath | None = None,
    instruction: str = "",
    pages: Pages | None = None,
    password: str | None = None,
    **settings: Any,
) -> Extracted:
    """Read typed fields from one document, each with its page, box and confidence.

    `fields` is a pydantic model, a JSON Schema or the path of one, or a list such as
    "vendor,total:money". `settings` are those of `Chat`.
    """
    shape = fields if isinstance(fields, type) and issubclass(fields, BaseModel) else None
    wanted = _read_fields(shape.model_json_schema() if shape else fields)
    with _call(paths_of(files), pages, password, model, settings) as call:
        chat, name = call.runtime.chat, call.model or call.runtime.pool.default_model()
        given = call.settings.chat_options, call.passwords, call.action, instruction
        found = result_of(extraction.extract(chat, name, call.files, wanted, *given))
    assert found  # nobody else can cancel it
    read = tuple(PageUsed(*page) for page in found.pages)
    values = nested(wanted, found.values)
    return Extracted(values, found.details, read, found.notes, found.usage, shape)


def search(
    file: FilePath,
    question: str,
    *,
    top: int = 5,
    pages: Pages | None = None,
    password: str | None = None,
) -> FoundPages:
    """The pages of a document that best match a question. No vision-language model is loaded."""
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}.")
    with _call(paths_of([file]), pages, password, None, {}) as call:
        runtime, (attachment,) = call.runtime, call.files
        runtime.chat.check(question, ChatOptions())
        if attachment.kind == "video":
            raise InputError(f"{attachment.name} is a video, which has no pages to search.")
        opened = runtime.files.open(attachment, call.passwords)
        return result_of(PageSearch(runtime.documents, opened, top).find(question))


def transcribe(
    file: FilePath,
    *,
    method: MethodChoice = "auto",
    model: FilePath | None = None,
    pages: Pages | None = None,
    password: str | None = None,
    page_markers: bool = False,
    **settings: Any,
) -> Transcript:
    """A PDF or a picture as Markdown. A page that fails is named in `notes`, and does not raise."""
    if method not in (methods := get_args(MethodChoice)):
        raise InputError(f"The method is one of {', '.join(methods)}, not {method!r}.")
    with _call(paths_of([file]), pages, password, model, settings) as call:
        transcriber, (attachment,), chosen = call.runtime.transcriber, call.files, call.settings
        length = chosen.max_tokens if "max_tokens" in chosen.model_fields_set else None
        options = TranscribeOptions(method, call.model, chosen.chat_options, length)
        events = transcriber.pages(attachment, options, call.passwords, call.action)
        results = tuple(event for event in events if isinstance(event, PageResult))
        failures = (f"Page {each.page}: {each.error}" for each in results if each.error)
        notes = (*transcriber.notes(attachment, call.passwords), *failures)
    return Transcript(as_markdown(results, page_markers), results, notes)


def close() -> None:
    """Free the models that `extract`, `search` and `transcribe` have loaded."""
    with _lock:
        while _runtimes:
            _runtimes.popitem()[1].close()


class _Call(NamedTuple):
    runtime: Runtime
    settings: Settings
    model: str | None
    files: tuple[Attachment, ...]
    passwords: dict[str, str]
    action: Action


@contextmanager
def _call(
    paths: Sequence[Path],
    pages: Pages | None,
    password: str | None,
    model: FilePath | None,
    given: Mapping[str, Any],
) -> Iterator[_Call]:
    """Models share one runtime, whose pool frees the least used when memory runs short."""
    if not paths:
        raise InputError("No file was given.")
    named = None if model is None else (os.fspath(model),)
    settings = load_settings(model=named, **given)
    lasting = {name: value for name, value in given.items() if name not in _OF_ONE_CALL}
    shared = load_settings(model=named if settings.adapter else None, **lasting)
    with _lock:
        if (runtime := _runtimes.get(shared)) is None:
            runtime = _runtimes[shared] = Runtime(shared)
    message, passwords = runtime.files.question("", paths, page_range(pages), password)
    name, action = next(iter(settings.model), None), runtime.begin("")
    try:
        yield _Call(runtime, settings, name, message.attachments, passwords, action)
    finally:
        action.cancel()


def _read_fields(fields: object) -> tuple[Field, ...]:
    match fields:
        case Mapping():
            return from_schema(dict(fields))
        case str() if not fields.lower().endswith(".json"):
            return parse_fields(fields)
        case str() | os.PathLike():
            return read_schema(Path(fields).expanduser(), os.fspath(fields))
        case [*names]:
            return parse_fields(",".join(map(str, names)))
    raise InputError("Give the fields as a pydantic model, a JSON Schema or a list of names.")


def _found(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _found(value) for name, value in values.items() if value is not None}
    return [*map(_found, values)] if isinstance(values, list) else values
