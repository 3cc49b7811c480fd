"""A checkpoint's tokens: text to ids with typed control tokens disarmed, and ids to bytes."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, normalizers

# These are part of an answer, so they are shown, and stay tokens when the answer is sent back.
_MARKER = re.compile(r"think|thought|(?<![a-z])(box|quad|ref|point)(?![a-z])", re.IGNORECASE)
_DOCTAG = re.compile(r"<(?!\||row_|global)")  # so are these, in a vocabulary for Docling
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_BREAK = "\ufdef"  # a noncharacter, which Unicode sets aside for a program's own use
# Processors use the other two to mark a placeholder that they should skip.
_RESERVED = re.compile(f"[{_BREAK}\U000f0000\U000f0001]")
_ZERO_WIDTH_SPACE = "\u200b"


class Vocabulary:
    """Safe to share between threads: it has its own copy of the tokenizer, which never changes."""

    def __init__(self, processor: Any, sample: str) -> None:
        """`sample` is a conversation in the model's template, which shows its control tokens."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._byte_of_letter = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self._bos = processor.tokenizer.bos_token
        _ignore_breaks(processor.tokenizer.backend_tokenizer)
        self._tokenizer = Tokenizer.from_str(processor.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._breaks = dict.fromkeys(_placeholders(processor), _BREAK)
        self._control_ids = set()
        has_doctags = self._tokenizer.token_to_id("<doctag>") is not None
        for index, token in self._added.items():
            text = token.content
            is_markup = _MARKER.search(text) or (has_doctags and _DOCTAG.match(text))
            in_template = text in sample and _is_tag(text)
            looks_special = token.special or in_template or re.fullmatch(r"<\|.+\|>", text)
            if text in self._breaks or (looks_special and not is_markup):
                self._control_ids.add(index)
                # A token that is matched after normalising needs a break that stays.
                self._breaks[text] = _ZERO_WIDTH_SPACE if token.normalized else _BREAK
        self._controls = re.compile("|".join(map(re.escape, self._breaks)))
        decoder = self._tokenizer.decoder
        self._byte_level = decoder is not None and decoder.decode(["aĠa"]) == "a a"
        self.drops_first_space = decoder is not None and decoder.decode(["▁a"]) == "a"

    def disarm(self, text: str) -> str:
        """Split each control token, so that `encode` spells it out as ordinary text."""
        text = _RESERVED.sub("", text.encode(errors="replace").decode())  # lone surrogates
        return self._controls.sub(lambda m: m[0][0] + self._breaks[m[0]] + m[0][1:], text)

    def printable(self, prompt: str) -> str:
        return prompt.replace(_BREAK, _ZERO_WIDTH_SPACE)

    def encode(self, prompt: str) -> list[int]:
        lacks_first = not self.has_first_token(prompt)
        return self._tokenizer.encode(prompt, add_special_tokens=lacks_first).ids

    def has_first_token(self, prompt: str) -> bool:
        return bool(self._bos) and prompt.startswith(self._bos)

    def encode_plainly(self, text: str) -> list[int]:
        """With no control tokens, added or typed."""
        return self._tokenizer.encode(self.disarm(text), add_special_tokens=False).ids

    def leading_control(self, text: str) -> int | None:
        """The control token that `text` starts with, spaces aside."""
        found = self._controls.match(text.lstrip())
        return self._tokenizer.token_to_id(found[0]) if found else None

    def added(self, token_ids: Iterable[int | None]) -> dict[int, str]:
        """The text of those that are added tokens."""
        return {i: self._added[i].content for i in token_ids if i is not None and i in self._added}

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def bytes_of(self, token_id: int) -> bytes:
        if token_id in self._added:
            return self._added[token_id].content.encode()
        piece = self._tokenizer.id_to_token(token_id) or ""  # embeddings can have spare rows
        if self._byte_level and all(letter in self._byte_of_letter for letter in piece):
            return bytes(self._byte_of_letter[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def _placeholders(processor: Any) -> list[str]:
    """What a processor looks for in the text, or writes there, whether or not it is a token."""
    named = [getattr(processor, name) for name in dir(processor) if name.endswith("_token")]
    return [text for text in named if isinstance(text, str) and _is_tag(text)]


def _is_tag(text: str) -> bool:
    """Some tokenizers add words and runs of spaces as tokens too."""
    return len(text.strip()) > 2 and not text.strip().isalnum()


def _ignore_breaks(tokenizer: Tokenizer) -> None:
    """Control tokens are matched first; breaks then vanish before the rest is tokenised."""
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
