"""A word and where it stands."""

from vlm_demo.media.file import Word
from vlm_demo.media.geometry import Box, as_fractions, is_centred_in

__all__ = ["Box", "Word", "as_fractions", "is_centred_in"]
