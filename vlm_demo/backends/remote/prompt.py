"""What a server is shown: text and scaled pictures, with a guess at their cost in tokens."""

import base64
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import Clip, Picture, Prepared, PromptTurn, Request, Scaled, Size
from vlm_demo.backends.families import UNKNOWN, Traits
from vlm_demo.backends.families.sizing import Patches, Square, Tiles
from vlm_demo.backends.remote.server import OLLAMA
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Detail

_TILE_EACH_PICTURE = ("vllm", "vlm-demo")  # others give OneVision one tile for each of several
_OLLAMA_PICTURE_TOKENS = 768  # what it counts for any picture, when it decides what to drop
_OLLAMA_QWEN_TOKENS = 1024  # it enlarges a smaller picture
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
class _Shown:
    image: Image.Image
    shape: Scaled
    tokens: int
    tile: Size | None = None  # if it is followed by its tiles, as pictures of their own

    def draw(self) -> list[Image.Image]:
        """New pictures, which carry no metadata."""
        whole = self.shape.draw(self.image)
        if self.tile is None:
            return [whole]
        across, down = (_spans(length, self.tile[0]) for length in whole.size)
        tiles = [whole.crop((x0, y0, x1, y1)) for y0, y1 in down for x0, x1 in across]
        whole.thumbnail(self.tile)
        return [whole, *tiles]


def _spans(length: int, longest: int) -> list[tuple[int, int]]:
    count = math.ceil(length / longest)
    return list(pairwise(length * n // count for n in range(count + 1)))


class Pictures:
    """How one family's pictures go to one kind of server."""

    def __init__(self, traits: Traits, owner: str) -> None:
        self.traits, self.owner, self.sizing = traits, owner, traits.sizing
        if owner == OLLAMA and isinstance(self.sizing, Patches):
            self.sizing = replace(self.sizing, least_tokens=_OLLAMA_QWEN_TOKENS)

    def show(self, image: Image.Image, detail: Detail, several: bool) -> _Shown:
        sizing, is_untiled = self.sizing, self.owner not in _TILE_EACH_PICTURE
        if several and is_untiled and self.traits.tiles_only_alone and isinstance(sizing, Tiles):
            return _in_tiles(image, detail, sizing)
        shape = sizing.shape(image.size, detail)
        least = _OLLAMA_PICTURE_TOKENS if self.owner == OLLAMA else 0
        return _Shown(image, shape, max(least, sizing.tokens(shape.canvas)) + _MARKER_TOKENS)


def _in_tiles(image: Image.Image, detail: Detail, sizing: Tiles) -> _Shown:
    """Cut here as the model's processor would cut a picture that came alone."""
    most = {"low": 1, "medium": sizing.medium_tiles, "high": sizing.most_tiles}[detail]
    shape = sizing.within(image.size, most)
    tiles = math.prod(math.ceil(length / sizing.side) for length in shape.canvas)
    each = Square(sizing.side).tokens(sizing.tile) + _MARKER_TOKENS
    if tiles == 1:
        return _Shown(image, shape, each)
    return _Shown(image, shape, (1 + tiles) * each, sizing.tile)


class ServerPrompt:
    def __init__(self, request: Request, pictures: Pictures) -> None:
        if not request.turns:
            raise InputError("The conversation is empty; ask a question.")
        self.request, self._pictures = request, pictures
        parts = [p for turn in request.turns for p in turn.parts if not isinstance(p, str)]
        self._several = sum(len(p.frames) if isinstance(p, Clip) else 1 for p in parts) > 1
        self._turns = [(turn.role, list(self._pieces(turn))) for turn in request.turns]
        pieces = [piece for _, pieces in self._turns for piece in pieces]
        self._texts = [piece for piece in pieces if isinstance(piece, str)]
        self._shown = [piece for piece in pieces if isinstance(piece, _Shown)]

    def prepare(self) -> Prepared:
        lines = (
            f"{role}: {''.join(p if isinstance(p, str) else '<picture>' for p in pieces)}"
            for role, pieces in self._turns
        )
        tokens = _TURN_TOKENS * (1 + len(self._turns)) + sum(map(guess_tokens, self._texts))
        tokens += sum(shown.tokens for shown in self._shown)
        return Prepared("\n".join(lines), tokens, tuple(shown.shape for shown in self._shown))

    def least_tokens(self) -> int:
        """A server that counts fewer may not have read it all."""
        share = _UNKNOWN_SHARE if self._pictures.traits is UNKNOWN else _KNOWN_SHARE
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

    def _pieces(self, turn: PromptTurn) -> Iterator[str | _Shown]:
        """Neighbouring texts are joined, since some servers put a line break between parts."""
        unfolded = filter(None, self._unfolded(turn))
        for is_text, pieces in groupby(unfolded, lambda piece: isinstance(piece, str)):
            run = list(pieces)
            yield from [_disarm("".join(map(str, run)))] if is_text else run

    def _unfolded(self, turn: PromptTurn) -> Iterator[str | _Shown]:
        for part in turn.parts:
            if isinstance(part, str):
                yield part
            elif isinstance(part, Picture):
                yield self._pictures.show(part.image, self.request.detail, self._several)
            elif not part.frames:
                raise InputError(f"There are no frames in {part.label}; choose another video.")
            else:
                for frame, time_s in zip(part.frames, part.times_s, strict=True):
                    shown = self._pictures.show(frame, "low", self._several)
                    yield from (f"Frame at {time_s:.1f} s:", shown, "\n")

    def _content(self, pieces: list[str | _Shown]) -> str | list[dict[str, Any]]:
        if all(isinstance(piece, str) for piece in pieces):
            return "".join(map(str, pieces))  # the form that every server takes for every role
        return [self._part(piece) for piece in _drawn(pieces)]

    def _part(self, piece: str | Image.Image) -> dict[str, Any]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        file, detail = io.BytesIO(), self.request.detail
        piece.save(file, "PNG", compress_level=3)  # which keeps small print sharp
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        level = {} if detail == "medium" else {"detail": detail}  # the protocol has no medium
        part = {"type": "image_url", "image_url": {"url": url, **level}}
        if self._several and self._pictures.traits.is_llava and self._pictures.owner == "sglang":
            part["modalities"] = "multi-images"  # or it would read only the first picture
        return part


def guess_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def _disarm(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text.encode(errors="replace").decode())


def _drawn(pieces: list[str | _Shown]) -> Iterator[str | Image.Image]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, str) else piece.draw()
