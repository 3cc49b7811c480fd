"""What every backend takes and gives. Free of torch, so that any layer may import it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

from PIL import Image

from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.events import Event
from vlm_demo.core.options import Detail, Sampling
from vlm_demo.core.settings import QuantizeName

Size = tuple[int, int]  # width, height
EngineKind = Literal["fast", "reference", "server"]


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # upright RGB, of any size and shape; never changed afterwards
    label: str = "the picture"  # for progress ("Reading page 2 of 3"); never in the prompt


@dataclass(frozen=True)
class Clip:
    """Frames of one video, all of one size. A model without video input gets them as pictures."""

    frames: tuple[Image.Image, ...]
    times_s: tuple[float, ...]
    duration_s: float
    label: str = "the video"


Part = str | Picture | Clip


@dataclass(frozen=True)
class PromptTurn:
    """Text parts are plain text, joined with nothing between; the backend disarms its tokens."""

    role: Literal["system", "user", "assistant"]
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Request:
    turns: tuple[PromptTurn, ...]
    detail: Detail
    sampling: Sampling = Sampling()
    top_logprobs: int = 0  # alternatives reported with each token
    answer_prefix: str = ""  # the model continues this; the stream holds only what follows it
    # Emitted in place of the model's choices, whatever `sampling` and the stop tokens say.
    forced_tokens: tuple[int, ...] = ()
    # Only reads the prompt into the caches, when nobody else is waiting, and ends with `Done`.
    background: bool = False
    owner: str = ""  # the visitor or API client; owners take turns. Empty: the operator

    @property
    def constrained(self) -> bool:
        """Whether a schema or regex holds the answer, with any prefix, to a shape."""
        return bool(self.sampling.json_schema or self.sampling.regex) and not self.forced_tokens


@dataclass(frozen=True)
class Scaled:
    """The shape in which one picture or frame reaches the model."""

    size: Size  # the picture itself, after scaling
    canvas: Size  # with any padding; the picture is centred on it
    fill: tuple[int, int, int] = (255, 255, 255)

    def draw(self, image: Image.Image) -> Image.Image:
        canvas = Image.new("RGB", self.canvas, self.fill)
        corner = ((self.canvas[0] - self.size[0]) // 2, (self.canvas[1] - self.size[1]) // 2)
        canvas.paste(image.resize(self.size, Image.Resampling.BICUBIC), corner)
        return canvas


@dataclass(frozen=True)
class Prepared:
    prompt: str  # after the chat template, with one placeholder for each picture
    prompt_tokens: int  # with the pictures' tokens
    pictures: tuple[Scaled, ...]  # one for each Picture and each frame of a Clip, in order


@dataclass(frozen=True)
class Spec:
    name: str
    family: str  # from the checkpoint's config, such as "Qwen2-VL"
    context_tokens: int
    default_detail: Detail
    details: tuple[Detail, ...]  # "low", and each level that shows more than the one below
    max_frames: int  # of one video
    single_picture: bool  # trained on one picture a conversation, so it blends several
    notes: tuple[str, ...] = ()  # what the user should know about how it was loaded
    engine: EngineKind = "reference"  # as planned; loading may still fall back to the reference
    continues: bool = True  # takes an answer prefix, which few servers do


class Stream(Protocol):
    """Yields at least one event a second, and ends with `Done` or raises `VlmDemoError`."""

    def __iter__(self) -> Iterator[Event]: ...

    def __next__(self) -> Event: ...

    def cancel(self) -> None:
        """Thread-safe and non-blocking. The stream then ends with finish reason "cancelled"."""

    def awaits_verdict(self) -> bool:
        """Whether it has its turn on a server that may still refuse it."""


class Backend(Protocol):
    @property
    def spec(self) -> Spec: ...

    def prepare(self, request: Request) -> Prepared:
        """Needs no weights and is cheap to repeat. The count may exceed the context."""

    def stream(self, request: Request) -> Stream:
        """Queues at once, or raises `BusyError`, or `InputError` for a request it cannot take."""


@dataclass(frozen=True)
class ModelStatus:
    """The device and what follows it are those in use when loaded, and otherwise those planned."""

    entry: ModelEntry
    downloaded: bool
    loaded: bool
    fits: bool | None  # with room for three pages and no other model; None if its size is unknown
    memory_gb: float | None
    device: str
    dtype: str
    attention: str
    notes: tuple[str, ...]
    engine: EngineKind = "reference"
    quantize: QuantizeName = "none"
    failed: bool = False  # the latest try to open or load it

    @property
    def precision(self) -> str:
        return self.dtype if self.quantize == "none" else f"{self.dtype} with {self.quantize}"


class Host(Protocol):
    """Where models run: in this process, in a leased one or on a server."""

    def status(self, name: str) -> ModelStatus:
        """Never touches the network, and never raises for a bad name."""

    def backend(self, name: str) -> Backend: ...

    def load(self, name: str) -> Stream: ...
