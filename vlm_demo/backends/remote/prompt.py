"""What a server is shown: text and scaled pictures, with a guess at their cost in tokens."""

import base64
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import (
    Clip,
    Part,
    Picture,
    Prepared,
    PromptTurn,
    Request,
    Scaled,
    Size,
)
from vlm_demo.backends.families.sizing import Patches, Sizing, Square, distinct_details
from vlm_demo.backends.families.table import ONEVISION, ONEVISION_TILES, UNKNOWN, Traits
from vlm_demo.backends.remote import ollama
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Detail

_TILE_EACH_PICTURE = ("vllm", "vlm-demo")  # others give OneVision one tile for each of several
_MARKER_TOKENS = 2  # around a picture
_TURN_TOKENS = 8
# Of the pictures' estimated cost, the least that a server is expected to count.
_KNOWN_SHARE, _UNKNOWN_SHARE = 0.9, 0.5
# On the high side: a short word or a piece of a long one, a line break, or any other character.
_TOKEN = re.compile(r"[A-Za-z]{1,6}|\n|\S")
# The tokenizer is unknown, so these are the forms that the known families' control tokens take.
_CONTROL = re.compile(
    r"<(?=\|(?!(?:object_ref|box|quad)_)[\w.]{1,40}\|>"
    r"|(?:/?s|image|video|global-img|fake_token_around_image|(?:start|end)_of_\w{1,20})>)"
    r"|\[(?=/?INST\])"
)
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True)
class Shown:
    image: Image.Image
    shape: Scaled
    tokens: int
    grid: Size = (1, 1)  # columns and rows of tiles, which then follow it as pictures of their own

    def draw(self) -> list[Image.Image]:
        """New pictures, which carry no metadata."""
        whole = self.shape.draw(self.image)
        if self.grid == (1, 1):
            return [whole]
        (columns, rows), (width, height) = self.grid, whole.size
        tiles = [
            whole.crop(
                (
                    width * x // columns,
                    height * y // rows,
                    width * (x + 1) // columns,
                    height * (y + 1) // rows,
                )
            )
            for y in range(rows)
            for x in range(columns)
        ]
        whole.thumbnail(ONEVISION_TILES.tile)
        return [whole, *tiles]


@dataclass(frozen=True)
class Pictures:
    traits: Traits
    owner: str  # the kind of server

    def show(self, image: Image.Image, detail: Detail, several: bool) -> Shown:
        if several and self.traits is ONEVISION and self.owner not in _TILE_EACH_PICTURE:
            return _in_tiles(image, detail)
        shape = self._sizing.shape(image.size, detail)
        least = ollama.COUNTED_PICTURE_TOKENS if self.owner == ollama.OWNER else 0
        return Shown(image, shape, max(least, self._sizing.tokens(shape.canvas)) + _MARKER_TOKENS)

    @property
    def details(self) -> tuple[Detail, ...]:
        return distinct_details(self._sizing.shape)

    def part_fields(self, several: bool) -> dict[str, str]:
        """Unless told of the others, SGLang gives a LLaVA only the first picture."""
        is_llava = isinstance(self.traits.sizing, Square)
        needed = several and is_llava and self.owner == "sglang"
        return {"modalities": "multi-images"} if needed else {}

    @property
    def _sizing(self) -> Sizing:
        sizing = self.traits.sizing
        if self.owner == ollama.OWNER and isinstance(sizing, Patches):
            return replace(sizing, least_tokens=ollama.LEAST_QWEN_TOKENS)
        return sizing


def _in_tiles(image: Image.Image, detail: Detail) -> Shown:
    """Cut here as the model's processor would cut a picture that came alone."""
    sizing = ONEVISION_TILES
    most = {"low": 1, "medium": sizing.medium_tiles, "high": sizing.most_tiles}[detail]
    shape = sizing.within(image.size, most)
    columns, rows = (math.ceil(n / sizing.side) for n in shape.canvas)
    count = 1 if columns == rows == 1 else 1 + columns * rows
    each = Square(sizing.side).tokens(sizing.tile) + _MARKER_TOKENS
    return Shown(image, shape, count * each, (columns, rows))


@dataclass(frozen=True)
class Prompt:
    request: Request
    pictures: Pictures

    def prepare(self) -> Prepared:
        if not self.request.turns:
            raise InputError("The conversation is empty; ask a question.")
        lines = (
            f"{role}: {''.join(p if isinstance(p, str) else '<picture>' for p in pieces)}"
            for role, pieces in self._turns
        )
        tokens = _TURN_TOKENS * (1 + len(self._turns)) + sum(map(guess_tokens, self._texts))
        tokens += sum(shown.tokens for shown in self._shown)
        return Prepared("\n".join(lines), tokens, tuple(shown.shape for shown in self._shown))

    def least_tokens(self) -> int:
        """A server that counts fewer may not have read it all."""
        share = _UNKNOWN_SHARE if self.pictures.traits is UNKNOWN else _KNOWN_SHARE
        words = sum(len(text.split()) for text in self._texts)
        return words + int(share * sum(shown.tokens for shown in self._shown))

    def messages(self) -> list[dict[str, Any]]:
        return [{"role": role, "content": self._content(pieces)} for role, pieces in self._turns]

    def as_sent(self) -> Request:
        """The very text and pixels that a server gets, so that a local model can be given them."""
        turns = (
            PromptTurn(role, tuple(p if isinstance(p, str) else Picture(p) for p in _drawn(pieces)))
            for role, pieces in self._turns
        )
        return replace(self.request, turns=tuple(turns))

    @cached_property
    def _several(self) -> bool:
        parts = [p for turn in self.request.turns for p in turn.parts if not isinstance(p, str)]
        return sum(len(part.frames) if isinstance(part, Clip) else 1 for part in parts) > 1

    @cached_property
    def _turns(self) -> list[tuple[Any, list[str | Shown]]]:
        return [(turn.role, self._pieces(turn)) for turn in self.request.turns]

    @property
    def _texts(self) -> list[str]:
        return [piece for _, pieces in self._turns for piece in pieces if isinstance(piece, str)]

    @property
    def _shown(self) -> list[Shown]:
        return [piece for _, pieces in self._turns for piece in pieces if isinstance(piece, Shown)]

    def _pieces(self, turn: PromptTurn) -> list[str | Shown]:
        """Neighbouring texts are joined, since some servers put a line break between parts."""
        pieces: list[str | Shown] = []
        for piece in (piece for part in turn.parts for piece in self._unfold(part)):
            if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            elif piece:
                pieces.append(piece)
        return [_disarm(piece) if isinstance(piece, str) else piece for piece in pieces]

    def _unfold(self, part: Part) -> Iterator[str | Shown]:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Picture):
            yield self.pictures.show(part.image, self.request.detail, self._several)
        elif not part.frames:
            raise InputError(f"There are no frames in {part.label}; choose another video.")
        else:
            for frame, time_s in zip(part.frames, part.times_s, strict=True):
                shown = self.pictures.show(frame, "low", self._several)
                yield from (f"Frame at {time_s:.1f} s:", shown, "\n")

    def _content(self, pieces: list[str | Shown]) -> str | list[dict[str, Any]]:
        if all(isinstance(piece, str) for piece in pieces):
            return "".join(map(str, pieces))  # the form that every server takes for every role
        fields, detail = self.pictures.part_fields(self._several), self.request.detail
        return [
            {"type": "text", "text": p} if isinstance(p, str) else _image_part(p, detail) | fields
            for p in _drawn(pieces)
        ]


def guess_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def _disarm(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text.encode(errors="replace").decode())


def _drawn(pieces: list[str | Shown]) -> Iterator[str | Image.Image]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, str) else piece.draw()


def _image_part(image: Image.Image, detail: Detail) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)  # which keeps small print sharp
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    level = {} if detail == "medium" else {"detail": detail}  # the protocol has no medium
    return {"type": "image_url", "image_url": {"url": url, **level}}
