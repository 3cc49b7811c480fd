"""What passes between the app and a PDF worker, pickled over the worker's standard streams."""

import pickle
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from vlm_demo.media.disk import FileVersion

Action = Literal["summary", "size", "sizes", "render", "text", "call"]
FailureKind = Literal["locked", "xfa", "large", "damaged", "timeout", "crash"]


@dataclass(frozen=True)
class Source:
    version: FileVersion
    password: str = field(repr=False)
    most_bytes: int  # for the files inside a portfolio, unpacked


@dataclass(frozen=True)
class Job:
    source: Source
    action: Action
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Embedded:
    """A file inside a PDF."""

    name: str
    pages: range = range(0)  # where a portfolio's PDF stands among the whole's pages, from 1
    problem: FailureKind | None = None


@dataclass(frozen=True)
class Summary:
    page_count: int
    repaired: bool
    embedded: tuple[Embedded, ...]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    cause: str = ""


def send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return pickle.load(stream)
