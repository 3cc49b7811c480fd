"""Turns a server's chunks into events."""

import codecs
import time
from collections.abc import Callable
from typing import Any

from vlm_demo.backends.remote.prompt import guess_tokens
from vlm_demo.backends.stream import StopFinder
from vlm_demo.core.events import Done, Event, FinishReason, Text, Timings, Token, Usage
from vlm_demo.core.options import Sampling

UNKNOWN_ID = -1  # servers give a token's text, not its number
_LEAST_LOGPROB = -9999.0


class Answer:
    """A chunk of the wrong form raises one of `MALFORMED`."""

    MALFORMED = (ValueError, LookupError, TypeError, AttributeError)

    def __init__(
        self, sampling: Sampling, prompt_guess: int, send: Callable[[Event], None]
    ) -> None:
        self._stops = StopFinder(sampling.stop)
        self._shows_thoughts = not (sampling.json_schema or sampling.regex)
        self._prompt_guess = prompt_guess
        self._send = send
        self._thinking = False
        self._started_at = self._first_at = self._last_at = 0.0
        self._guessed_tokens = 0
        self.text = ""  # as sent on, without thoughts
        self.characters = 0  # received, with thoughts
        self.scored_tokens = 0
        self.usage: Usage | None = None
        self.finish_reason = ""  # in the server's own word
        self.fingerprint = ""  # which names the engine, even through a proxy
        self.signed_off = False  # it closed the stream in good order, after some text
        self.overran = False  # the server wrote on after a stop string

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def begun(self) -> bool:
        return bool(self.characters or self.scored_tokens)

    @property
    def age_s(self) -> float:
        """Since its first piece came."""
        return time.perf_counter() - self._first_at if self._first_at else 0.0

    def start_clock(self) -> None:
        self._started_at = time.perf_counter()

    def take(self, chunk: dict[str, Any]) -> None:
        """Also takes a whole completion, from a server that does not stream."""
        self.fingerprint = str(chunk.get("system_fingerprint") or self.fingerprint)
        if usage := chunk.get("usage"):
            self.usage = _usage(usage) or self.usage
        for choice in (chunk.get("choices") or ())[:1]:
            delta = choice.get("delta") or choice.get("message") or {}
            thought = _text(delta.get("reasoning_content") or delta.get("reasoning"))
            content = _text(delta.get("content") or delta.get("refusal"))
            tokens = [_token(row) for row in (choice.get("logprobs") or {}).get("content") or ()]
            if self.stopped:
                self.overran = bool(content)
            elif thought or content or tokens:
                self._count(thought + content, tokens)
                self._think(thought, ends=bool(content))
                self._write_scored(content, tokens)
            self.finish_reason = str(choice.get("finish_reason") or self.finish_reason)

    def flush(self) -> None:
        """Give up what was held back, however the stream ended."""
        self._emit(self._stops.flush())

    def done(self, reason: FinishReason) -> Done:
        usage = self.usage or Usage(self._prompt_guess, self.scored_tokens or self._guessed_tokens)
        if not self._first_at:
            return Done(reason, usage, Timings())
        writing_s = self._last_at - self._first_at
        rate = max(0, usage.completion_tokens - 1) / writing_s if writing_s else 0.0
        return Done(reason, usage, Timings(self._first_at - self._started_at, rate))

    def _count(self, text: str, tokens: list[Token]) -> None:
        self._last_at = time.perf_counter()
        self._first_at = self._first_at or self._last_at
        self.characters += len(text)
        self.scored_tokens += len(tokens)
        self._guessed_tokens += max(1, guess_tokens(text))

    def _think(self, thought: str, ends: bool) -> None:
        """Puts back the markers that the server's parser took out, as a local model keeps them."""
        if thought and self._shows_thoughts:
            self._send(Text(thought if self._thinking else f"<think>{thought}"))
            self._thinking = True
        if ends and self._thinking:
            self._send(Text("</think>\n"))
            self._thinking = False

    def _write_scored(self, content: str, tokens: list[Token]) -> None:
        """Each token goes just before its own text, where the two can be matched."""
        spelled = b"".join(token.data for token in tokens) == content.encode()
        decoder = codecs.getincrementaldecoder("utf-8")()
        for token in tokens:
            if not self.stopped:
                self._send(token)
                self._write(decoder.decode(token.data) if spelled else "")
        if not spelled:
            self._write(content)

    def _write(self, piece: str) -> None:
        """Stop strings are applied here too: `transformers serve` leaves them in the text."""
        self._emit(self._stops.feed(piece))

    def _emit(self, text: str) -> None:
        if text:
            self.text += text
            self._send(Text(text))


def _text(value: Any) -> str:
    if isinstance(value, list):  # of parts, as in a request
        value = "".join(part.get("text") or "" for part in value)
    return (value or "").encode(errors="replace").decode()  # JSON can hold a lone surrogate


def _token(row: dict[str, Any]) -> Token:
    data = bytes(list(row["bytes"])) if row.get("bytes") else _text(row["token"]).encode()
    alternatives = sorted(map(_token, row.get("top_logprobs") or ()), key=lambda t: -t.logprob)
    logprob = _LEAST_LOGPROB if row["logprob"] is None else float(row["logprob"])
    return Token(UNKNOWN_ID, data, min(0.0, max(_LEAST_LOGPROB, logprob)), tuple(alternatives))


def _usage(usage: dict[str, Any]) -> Usage | None:
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    counted = int(prompt) > 0  # Xinference gives -1
    return Usage(int(prompt), int(completion or 0), int(cached)) if counted else None
