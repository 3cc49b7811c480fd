"""A checkpoint's tokens: text to ids with typed control tokens disarmed, and ids to bytes."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

# These are part of an answer, so they are shown, and stay tokens when the answer is sent back.
_MARKER = re.compile(r"think|thought|(?<![a-z])(box|quad|ref|point)(?![a-z])", re.IGNORECASE)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}

_BREAK = "\ufdef"  # a noncharacter, which Unicode sets aside for a program's own use
# Processors use the other two to mark a placeholder that they should skip.
_RESERVED = re.compile(f"[{_BREAK}\U000f0000\U000f0001]")
_ZERO_WIDTH_SPACE = "\u200b"


class Vocabulary:
    """Safe to share between threads: it has its own copy of the tokenizer, which never changes."""

    def __init__(self, tokenizer: Any, placeholders: Iterable[str]) -> None:
        self._bos = tokenizer.bos_token
        self._tokenizer = _copy_that_ignores_breaks(tokenizer.backend_tokenizer)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._breaks = dict.fromkeys(placeholders, _BREAK)
        self._control_ids = set()
        for index, token in self._added.items():
            if token.content in self._breaks or _is_control(token):
                self._control_ids.add(index)
                # A token that is matched after normalising needs a break that stays.
                self._breaks[token.content] = _ZERO_WIDTH_SPACE if token.normalized else _BREAK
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
        has_bos = bool(self._bos) and prompt.startswith(self._bos)
        return self._tokenizer.encode(prompt, add_special_tokens=not has_bos).ids

    def encode_plainly(self, text: str) -> list[int]:
        """With no control tokens, added or typed."""
        return self._tokenizer.encode(self.disarm(text), add_special_tokens=False).ids

    def leading_control(self, text: str) -> int | None:
        """The control token that `text` starts with, spaces aside."""
        found = self._controls.match(text.lstrip())
        return self._tokenizer.token_to_id(found[0]) if found else None

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def bytes_of(self, token_id: int) -> bytes:
        if token_id in self._added:
            return self._added[token_id].content.encode()
        piece = self._tokenizer.id_to_token(token_id) or ""  # embeddings can have spare rows
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def _is_control(token: Any) -> bool:
    looks_special = token.special or re.fullmatch(r"<\|.+\|>", token.content)
    return bool(looks_special) and not _MARKER.search(token.content)


def _copy_that_ignores_breaks(original: Tokenizer) -> Tokenizer:
    """Control tokens are matched first; breaks then vanish before the rest is tokenised."""
    tokenizer = Tokenizer.from_str(original.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
    return tokenizer
