"""The answers to one request, as a whole completion or as its chunks."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

from vlm_demo.api import replies
from vlm_demo.api.replies import ChunkChoice, Logprobs, Sources
from vlm_demo.api.shapes import Json
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Done, Text, Token, Usage
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.reply import ChatEvent
from vlm_demo.tasks.streams import Action, merge
from vlm_demo.tasks.workspace import Cancelled

_LEAST_LOGPROB = -9999.0
_VERDICT_S = 5  # the longest wait for a server to take or refuse a request


class Answers:
    """Made once every answer is queued and accepted, so a refusal comes before any of them.

    A search for pages that takes longer is not waited for.
    """

    def __init__(
        self,
        model: str,
        streams: Sequence[Iterable[ChatEvent | Sources]],
        undecided: Callable[[], bool],
        notes: Sequence[str],
        top: int | None,
        action: Action,
        files: ExitStack,
    ) -> None:
        """`top` is how many alternatives to list with each token, if tokens are listed at all.
        `files` is closed when the answers end."""
        self._model, self._count, self._notes = model, len(streams), list(notes)
        self._top, self._is_scored = top, top is not None
        self._usages: list[Usage] = []
        self._sources = [Sources() for _ in streams]
        name = f"chatcmpl-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "created": int(time.time()), "model": model}

        def follow() -> Iterator[list[ChunkChoice]]:
            with files:
                yield from self._follow(streams, action)

        batches, deadline = follow(), time.monotonic() + _VERDICT_S
        early: list[ChunkChoice] = []
        while time.monotonic() < deadline and undecided():
            if early := next(batches):
                break
        self._pieces = chain(early, chain.from_iterable(batches))

    def whole(self) -> replies.ChatCompletion:
        pieces, choices = list(self._pieces), []
        for index in range(self._count):
            *own, end = (piece for piece in pieces if piece.index == index)
            reason = end.finish_reason or "stop"
            message = replies.Answer(content="".join(piece.delta["content"] for piece in own))
            tokens = [token for piece in own if piece.logprobs for token in piece.logprobs.content]
            logprobs = Logprobs(content=tokens) if self._is_scored else None
            sources = dict(self._sources[index]) if self._count > 1 else {}
            choices.append(
                replies.Choice(
                    index=index, message=message, logprobs=logprobs, finish_reason=reason, **sources
                )
            )
        first: Json = dict(self._sources[0]) | {"notes": self._sources[0].notes or self._notes}
        return replies.ChatCompletion(**self._head, **first, choices=choices, usage=self._usage())

    def chunks(self, include_usage: bool) -> Iterator[replies.ChatCompletionChunk]:
        chunk = replies.ChunkWithUsage if include_usage else replies.ChatCompletionChunk
        for index in range(self._count):
            opening = ChunkChoice(index=index, delta={"role": "assistant", "content": ""})
            yield chunk(**self._head, choices=[opening], notes=[] if index else self._notes)
        for piece in self._pieces:
            sources = dict(self._sources[piece.index]) if piece.finish_reason else {}
            yield chunk(**self._head, **sources, choices=[piece])
        if include_usage:
            yield replies.ChunkWithUsage(**self._head, choices=[], usage=self._usage())

    def _follow(
        self, streams: Sequence[Iterable[object]], action: Action
    ) -> Iterator[list[ChunkChoice]]:
        """Several times a second, with whatever is new. Raises if an answer fails or is stopped."""
        unspoken: list[list[Token]] = [[] for _ in streams]
        lacks_scores = self._is_scored
        for arrivals in merge({n: self._done_last(n, s) for n, s in enumerate(streams)}, action):
            pieces: list[ChunkChoice] = []
            for index, event in arrivals:
                # A searched answer, which has a plan, may be in words that no model wrote.
                lacks_scores &= not isinstance(event, Token | Plan)
                match event:
                    case VlmDemoError():
                        yield pieces
                        raise event
                    case Token():
                        unspoken[index].append(event)
                    case Text() if lacks_scores:
                        raise InputError(f"The server behind {self._model} gives no logprobs.")
                    case Text():
                        pieces.append(self._piece(index, event.text, unspoken[index]))
                        unspoken[index] = []
                    case Done(finish_reason="stop" | "length" as reason):
                        # The token that ends an answer is no part of it; half a character is.
                        if unspoken[index] and reason == "length":
                            pieces.append(self._piece(index, "", unspoken[index]))
                        pieces.append(ChunkChoice(index=index, finish_reason=reason))
                        self._usages.append(event.usage)
            yield pieces
        if len(self._usages) < len(streams):
            raise Cancelled

    def _done_last(self, index: int, stream: Iterable[object]) -> Iterator[object]:
        """Clients stop reading at the finish reason, so it waits for the answer's sources."""
        done = None
        for event in stream:
            if isinstance(event, Sources):
                self._sources[index] = event
            elif isinstance(event, Done):
                done = event
            else:
                yield event
        yield done

    def _piece(self, index: int, text: str, tokens: Sequence[Token]) -> ChunkChoice:
        piece = ChunkChoice(index=index, delta={"content": text})
        if self._is_scored:
            rows = [
                _scored(token) | {"top_logprobs": [*map(_scored, token.alternatives[: self._top])]}
                for token in tokens
            ]
            piece.logprobs = Logprobs.model_validate({"content": rows})
        return piece

    def _usage(self) -> replies.Usage:
        wrote = sum(usage.completion_tokens for usage in self._usages)
        return replies.Usage.of(self._usages[0].prompt_tokens, wrote)


def _scored(token: Token) -> Json:
    return {
        "token": token.data.decode(errors="backslashreplace"),
        "logprob": max(_LEAST_LOGPROB, token.logprob),  # in this order, NaN gives the floor too
        "bytes": list(token.data),
    }
