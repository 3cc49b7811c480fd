"""A word and where it stands."""

from dataclasses import dataclass

from vlm_demo.media.pdf.lines import Box, is_centred_in

__all__ = ["Box", "Word", "as_fractions", "is_centred_in"]


@dataclass(frozen=True, slots=True)
class Word:
    text: str
    box: Box


def as_fractions(box: Box, width: float, height: float) -> Box:
    shares = (box[0] / width, box[1] / height, box[2] / width, box[3] / height)
    left, top, right, bottom = (min(max(share, 0.0), 1.0) for share in shares)
    return left, top, right, bottom
