"""A dataset's row, from a record in a plain table or in LlamaFactory's alpaca and sharegpt."""

import hashlib
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, Self

from vlm_demo.core.errors import InputError
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.batch.cells import column_key, field_labels, listed, native, pages_of
from vlm_demo.tasks.extract.fields import Field

Record = Mapping[str, Any]
_Turns = list[tuple[Literal["user", "assistant"], str]]

ANSWER_COLUMNS = (
    *("answer", "answers", "answer1", "label", "output", "response"),
    *("groundtruth", "gt", "gtanswer", "truth", "gold", "goldanswer"),
    *("expected", "expectedanswer", "correctanswer", "referenceanswer"),
)
FILE_COLUMNS = (
    *("image", "images", "imagepath", "imagefile", "imageurl", "img", "picture", "photo"),
    *("pdf", "file", "files", "filename", "filepath", "path"),
)
VIDEO_COLUMNS = ("video", "videos", "videopath")
_ALSO_RIGHT = re.compile(r"answers|answer\d+")
# For each part of a row, the columns that may hold it; the first that the row has counts.
_PLAIN = {
    "id": ("id", "questionid"),
    "images": FILE_COLUMNS,
    "videos": VIDEO_COLUMNS,
    "prompt": ("question", "instruction", "prompt", "query"),
    "query": ("input",),
    "response": ANSWER_COLUMNS,
    "messages": ("conversations", "messages"),
    "history": ("history",),
    "system": ("system",),
}
_MAPPED = {"id": "id", "prompt": "instruction", "response": "output", "messages": "conversations"}
_ROLES = {"user": ("human", "user"), "assistant": ("gpt", "assistant"), "system": ("system",)}
_PLACEHOLDER = re.compile(r"<(image|video)>\n?")
_OF_OPTIONS = re.compile(r"hint|options|choices|(?:option|choice)?[a-z]")


@dataclass(frozen=True)
class Media:
    """One file, named as the dataset names it, or the frames of one video."""

    names: tuple[str, ...]
    is_frames: bool = False


@dataclass(frozen=True)
class Row:
    id: str | int
    turns: tuple[Said[Media], ...] = ()  # the last is the question
    labels: tuple[str, ...] = ()  # each answer that counts as right
    system: str = ""
    is_placed: bool = False  # placeholders in the text say where the files go
    problem: str = ""  # why it cannot be asked
    unread: tuple[tuple[str, str], ...] = ()  # each column that lost to another, and the other
    options: Mapping[str, str] = field(default_factory=dict)  # by letter; the question lists them
    place: int = 0  # among its shard's rows, from 1, whichever of them are selected
    is_retry: bool = False
    pages: Mapping[str, str] = field(default_factory=dict)  # its own choice, by file
    expected: Record = field(default_factory=dict)  # labels by field; None is rightly empty
    others: Record = field(default_factory=dict)  # the user's columns that ask nothing

    @property
    def question(self) -> str:
        return self.turns[-1].text if self.turns else ""

    @property
    def files(self) -> list[str]:
        return [name for turn in self.turns for media in turn.files for name in media.names]

    def context(self, labels: tuple[str, ...] = ()) -> str:
        """A digest of what else decides its answer. Some journals have the labels in it too."""
        rest = [self.system, [turn.text for turn in self.turns[:-1]], labels, *self.pages.items()]
        return hashlib.sha256(ascii(rest).encode()).hexdigest()[:16]

    def with_labels(self, labels: Record) -> Self:
        """By field. The label of a plain question goes under the empty name."""
        expected = {name: label for name, label in {**self.expected, **labels}.items() if name}
        answers = (str(labels[""]),) if labels.get("") else self.labels
        return replace(self, labels=answers, expected=expected)


@dataclass(frozen=True)
class Columns:
    """An entry of dataset_info.json. With no formatting, the columns are known by their names."""

    formatting: Literal["alpaca", "sharegpt"] | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    fields: Sequence[Field] = ()  # columns with their names hold their labels

    def __repr__(self) -> str:
        """Journals hold a digest of this, so it must not follow the names in the code."""
        parts = self.formatting, self.columns, self.tags
        return "Shape(formatting={!r}, columns={!r}, tags={!r})".format(*parts)

    @cached_property
    def keys(self) -> frozenset[str]:
        names = [name for names in self._sources.values() for name in names]
        return frozenset(map(column_key, [*names, *(each.name for each in self.fields)])) - {""}

    @property
    def _sources(self) -> Mapping[str, Sequence[str]]:
        if self.formatting is None:
            return _PLAIN
        # As in LlamaFactory, an entry that names its prompt has no query unless it names that too.
        query = {} if "prompt" in self.columns else {"query": "input"}
        return {part: (name,) for part, name in {**_MAPPED, **query, **self.columns}.items()}

    def row(self, record: object, number: int, question: str | None) -> Row:
        """Never raises. `question` is for a row that has none; with None, such a row is bad."""
        if isinstance(record, InputError):
            return Row(number, problem=str(record))
        if not isinstance(record, dict):
            return Row(number, problem="The row is not an object with named columns.")
        expected, record = field_labels(record, self.fields, spared=FILE_COLUMNS)
        by_key = {column_key(name): value for name, value in record.items()}
        parts, read, unread = self._parts(record, by_key)
        options = {} if self.formatting else _options(by_key)
        read |= {key for key in by_key if options and _OF_OPTIONS.fullmatch(key)}
        others = {name: native(v) for name, v in record.items() if column_key(name) not in read}
        own = parts.get("id") if parts.get("id") is not None or not options else by_key.get("index")
        row_id = own if isinstance(own, str | int) and own != "" else number
        turns: _Turns = []
        labels: tuple[str, ...] = ()
        try:
            system = _text(parts.get("system"), "system prompt")
            if self.formatting == "sharegpt" or (not self.formatting and parts["messages"]):
                turns, labels, system = self._sharegpt(parts["messages"], system)
            else:
                turns, labels = _alpaca(parts)
            is_placed = any(_PLACEHOLDER.search(text) for _, text in turns)
            turns = self._with_question(turns, question)
            if options:
                hint = _text(by_key.get("hint"), "hint")
                lines = [turns[-1][1], *(f"{letter}. {text}" for letter, text in options.items())]
                turns[-1] = ("user", "\n".join([f"Hint: {hint}", *lines] if hint else lines))
            said = self._with_files(turns, parts, is_placed)
        except InputError as error:
            asked = tuple(Said[Media](role, (text,)) for role, text in turns[-1:])
            return Row(row_id, asked, labels, problem=str(error), expected=expected, others=others)
        row = Row(row_id, said, labels, system, is_placed, unread=unread, options=options)
        pages = pages_of(by_key.get("pages") or by_key.get("page"), row.files)
        return replace(row, pages=pages, expected=expected, others=others)

    def _parts(
        self, record: Record, by_key: Record
    ) -> tuple[Record, set[str], tuple[tuple[str, str], ...]]:
        """With the keys that were read, and each column that loses to another with that one."""
        parts: dict[str, Any] = {}
        taken: set[str] = set()
        unread: list[tuple[str, str]] = []
        for part, names in self._sources.items():
            held = [name for name in names if column_key(name) in by_key]
            values = {name: record.get(name, by_key[column_key(name)]) for name in held}
            filled = [name for name in held if values[name] not in (None, "", [])]
            # A file may be in any of its columns. But beside a blank answer, a column such as
            # "label" or "response" holds something else.
            read = (filled if part in ("images", "videos") else held)[:1]
            parts[part] = values[read[0]] if read and read[0] in filled else None
            if part == "response" and read:
                more = [] if self.formatting else filter(_ALSO_RIGHT.fullmatch, by_key)
                cells = {key: by_key[key] for key in more}
                cells = cells if read[0] in cells else {read[0]: parts[part], **cells}
                parts[part] = [each for cell in cells.items() for each in _answers(*cell)]
                read += cells
            lost = [name for name in filled if name not in read and values[name] != values[read[0]]]
            unread += [(name, read[0]) for name in lost if part != "id"]
            taken.update(column_key(name) for name in [*held, *read] if name not in lost)
        return parts, taken, tuple(unread)

    def _with_question(self, turns: _Turns, question: str | None) -> _Turns:
        *earlier, (_, last) = turns
        if _PLACEHOLDER.sub("", last).strip():
            return turns
        if question is None and not _PLACEHOLDER.search(last):
            column = self._sources["prompt"][0]
            raise InputError(f'The row has no question in a column named "{column}".')
        return [*earlier, ("user", last + (question or ""))]

    def _with_files(self, turns: _Turns, parts: Record, is_placed: bool) -> tuple[Said[Media], ...]:
        media = {kind: _media(parts.get(f"{kind}s"), kind) for kind in ("image", "video")}
        if self.formatting or (is_placed and any(media.values())):
            return _placed(turns, media)
        if is_placed:
            raise InputError("The row has an <image> or <video> placeholder, but names no file.")
        first = Said[Media]("user", (*media["image"], *media["video"], turns[0][1]))
        return (first, *(Said(role, (text,)) for role, text in turns[1:]))

    def _sharegpt(self, messages: object, system: str) -> tuple[_Turns, tuple[str, ...], str]:
        messages = listed(messages)
        if not messages or not all(isinstance(message, dict) for message in messages):
            column = self._sources["messages"][0]
            raise InputError(f'The row has no list of turns in a column named "{column}".')
        spoken = [self._turn(message) for message in messages]
        if spoken[0][0] == "system":
            system = spoken.pop(0)[1]
        turns: _Turns = [("assistant" if n % 2 else "user", t) for n, (_, t) in enumerate(spoken)]
        if not turns or turns != spoken:
            raise InputError("The turns must alternate between user and assistant, user first.")
        label = turns.pop()[1] if turns[-1][0] == "assistant" else ""
        return turns, (label,) if label else (), system

    def _turn(self, message: Record) -> tuple[str, str]:
        tags = self.tags
        calls = message.get(tags.get("role_tag", "from"), message.get("role"))
        content = message.get(tags.get("content_tag", "value"), message.get("content"))
        for role, usual in _ROLES.items():
            own = tags.get(f"{role}_tag")
            if (calls == own) if own else (column_key(str(calls)) in usual):
                if content is None:
                    raise InputError(f"A turn of the {role} has no text; check the content_tag.")
                return role, _text(content, "text of a turn")
        raise InputError(f"A turn is by {calls!r:.40}, not the user, assistant or system.")


def _alpaca(parts: Record) -> tuple[_Turns, tuple[str, ...]]:
    turns: _Turns = []
    for pair in listed(parts.get("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError("The history must be a list of [question, answer] pairs.")
        turns += [("user", _text(pair[0], "history")), ("assistant", _text(pair[1], "history"))]
    asked = (_text(parts.get(part), "question") for part in ("prompt", "query"))
    turns.append(("user", "\n".join(filter(None, asked))))
    labels = (_text(each, "answer") for each in parts["response"] or ())
    return turns, tuple(filter(None, labels))


def _answers(column: str, value: object) -> list[Any]:
    """A lone answer may well be "[1, 2]", so only under `answers` is such a text a list."""
    return listed(value) if column == "answers" or isinstance(value, list) else [value]


def _options(by_key: Record) -> dict[str, str]:
    """From columns A, B… (or option A, choice A), or from a list. "None" is an option too."""
    letters = string.ascii_uppercase
    given = listed(by_key.get("options") or by_key.get("choices"))
    for prefix in ("", "option", "choice"):
        keys = list(takewhile(by_key.__contains__, (prefix + each for each in letters.lower())))
        given = [by_key[key] for key in keys] if len(keys) > 1 else given
    texts = ("" if each is None else str(each).strip() for each in given)
    options = {letter: text for letter, text in zip(letters, texts, strict=False) if text}
    return options if len(options) > 1 else {}


def _text(value: object, what: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"The {what} must be text, not a list or an object.")
    text = "" if value is None else str(value).strip()
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"The {what} holds damaged characters; save the file as UTF-8.")
    return text


def _media(value: object, kind: str) -> list[Media]:
    media = []
    for item in listed(value):
        is_frames = kind == "video" and isinstance(item, list)
        names = item if is_frames else [str(item) if type(item) is int else item]
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise InputError(f"Each {kind} must be the path of a file.")
        media.append(Media(tuple(_text(name, "path") for name in names), is_frames))
    return media


def _placed(turns: _Turns, media: Mapping[str, list[Media]]) -> tuple[Said[Media], ...]:
    for kind, files in media.items():
        marks = sum(text.count(f"<{kind}>") for _, text in turns)
        if marks != len(files):
            raise InputError(
                f"The row has {marks} <{kind}> placeholder{'s' * (marks != 1)} for"
                f" {len(files)} file{'s' * (len(files) != 1)} in its {kind}s column."
            )
    if any(role == "assistant" and _PLACEHOLDER.search(text) for role, text in turns):
        raise InputError("Only a user's turn can hold an <image> or <video> placeholder.")
    waiting = {kind: iter(files) for kind, files in media.items()}
    said = []
    for role, text in turns:
        pieces = enumerate(_PLACEHOLDER.split(text))  # every second one is a kind of file
        said.append(Said(role, tuple(next(waiting[p]) if n % 2 else p for n, p in pieces if p)))
    return tuple(said)
