"""What a server is shown: text and scaled pictures, with a guess at their cost in tokens."""

import base64
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from vlm_demo.backends.contract import Part, Picture, Prepared, Request, Scaled, Size, Turn
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Detail
from vlm_demo.media.geometry import fit_within

_PIXELS: dict[Detail, int] = {"low": 512**2, "medium": 1024**2, "high": 2_000_000}
_MAX_ASPECT = 100  # Qwen refuses more than 200
_TOKEN_SIDE = 28  # Qwen2-VL's, and more tokens than most models spend on a large picture
_LEAST_PICTURE_TOKENS = 64
_TURN_TOKENS = 8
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


def prepare(request: Request) -> Prepared:
    if not request.turns:
        raise InputError("The conversation is empty; ask a question.")
    lines, shapes, tokens = [], [], _TURN_TOKENS
    for turn in request.turns:
        pieces = _pieces(turn, request.detail)
        shown = "".join(p if isinstance(p, str) else "<picture>" for p in pieces)
        lines.append(f"{turn.role}: {shown}")
        shapes += [piece.shape for piece in pieces if isinstance(piece, _Shown)]
        tokens += _TURN_TOKENS + sum(guess_tokens(p) for p in pieces if isinstance(p, str))
    return Prepared("\n".join(lines), tokens + sum(map(_picture_tokens, shapes)), tuple(shapes))


def guess_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def messages(request: Request) -> list[dict[str, Any]]:
    return [{"role": t.role, "content": _content(t, request.detail)} for t in request.turns]


def as_sent(request: Request) -> Request:
    """The very text and pixels that a server gets, so that a local model can be given them too."""

    def parts(turn: Turn) -> tuple[Part, ...]:
        pieces = _pieces(turn, request.detail)
        return tuple(p if isinstance(p, str) else Picture(p.shape.draw(p.image)) for p in pieces)

    return replace(request, turns=tuple(Turn(turn.role, parts(turn)) for turn in request.turns))


def _pieces(turn: Turn, detail: Detail) -> list[str | _Shown]:
    """Neighbouring texts are joined, since some servers put a line break between parts."""
    pieces: list[str | _Shown] = []
    for piece in (piece for part in turn.parts for piece in _unfold(part, detail)):
        if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
            pieces[-1] += piece
        elif piece:
            pieces.append(piece)
    return [_disarm(piece) if isinstance(piece, str) else piece for piece in pieces]


def _unfold(part: Part, detail: Detail) -> Iterator[str | _Shown]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, Picture):
        yield _Shown(part.image, _shape(part.image.size, detail))
    elif not part.frames:
        raise InputError(f"There are no frames in {part.label}; choose another video.")
    else:
        for frame, time_s in zip(part.frames, part.times_s, strict=True):
            yield from (f"Frame at {time_s:.1f} s:", _Shown(frame, _shape(frame.size, "low")), "\n")


def _disarm(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text.encode(errors="replace").decode())


def _shape(size: Size, detail: Detail) -> Scaled:
    least = math.ceil(max(size) / _MAX_ASPECT)
    padded = max(size[0], least), max(size[1], least)
    canvas = fit_within(padded, _PIXELS[detail])
    width, height = (max(1, round(size[n] * canvas[n] / padded[n])) for n in (0, 1))
    return Scaled((width, height), canvas)


def _picture_tokens(shape: Scaled) -> int:
    return max(_LEAST_PICTURE_TOKENS, math.prod(math.ceil(n / _TOKEN_SIDE) for n in shape.canvas))


def _content(turn: Turn, detail: Detail) -> str | list[dict[str, Any]]:
    pieces = _pieces(turn, detail)
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))  # the form that every server takes for every role
    return [
        {"type": "text", "text": p} if isinstance(p, str) else _image_part(p, detail)
        for p in pieces
    ]


def _image_part(shown: _Shown, detail: Detail) -> dict[str, Any]:
    file = io.BytesIO()
    # PNG keeps small print sharp. `draw` makes a new picture, which carries no metadata.
    shown.shape.draw(shown.image).save(file, "PNG", compress_level=3)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    level = {} if detail == "medium" else {"detail": detail}  # the protocol has no medium
    return {"type": "image_url", "image_url": {"url": url, **level}}
