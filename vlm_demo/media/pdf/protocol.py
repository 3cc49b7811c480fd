"""What passes between the app and a PDF worker, pickled over the worker's standard streams."""

import pickle
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from vlm_demo.media.disk import FileVersion

Action = Literal["summary", "size", "sizes", "render", "text", "call"]


@dataclass(frozen=True)
class Source:
    version: FileVersion
    password: str = field(repr=False)


@dataclass(frozen=True)
class Job:
    source: Source
    action: Action
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Summary:
    page_count: int
    repaired: bool


@dataclass(frozen=True)
class Failure:
    kind: Literal["locked", "damaged", "timeout", "crash"]
    cause: str = ""


def send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return pickle.load(stream)
