"""A completion in OpenAI's form, whole or as chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence

from vlm_demo.api.shapes import Json
from vlm_demo.core.events import Done, Token
from vlm_demo.tasks.completing.task import Completion, Step

_LEAST_LOGPROB = -9999.0


class Replies:
    def __init__(
        self, completion: Completion, model: str, samples: int, top_logprobs: int | None
    ) -> None:
        """`top_logprobs` is None if no log-probabilities were asked for."""
        self._steps = completion.steps
        self._notes = {"notes": list(completion.notes)} if completion.notes else {}
        self._samples = samples
        self._top_logprobs = top_logprobs
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        steps = [step for batch in self._steps for step in batch]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [
                self._choice(index, [step for step in steps if step.index == index])
                for index in range(self._samples)
            ],
            "usage": _usage([step.done for step in steps if step.done]),
            **self._notes,
        }

    def chunks(self, include_usage: bool) -> Iterator[Json]:
        head: Json = {**self._head, "object": "chat.completion.chunk"}
        head |= {"usage": None} if include_usage else {}
        for index in range(self._samples):
            opening = _delta(index, {"role": "assistant", "content": ""})
            yield {**head, "choices": [opening], **({} if index else self._notes)}
        endings = []
        for step in (step for batch in self._steps for step in batch):
            if step.done:
                endings.append(step.done)
                choice = _delta(step.index, {}, finish_reason=step.done.finish_reason)
            else:
                logprobs = self._logprobs(step.tokens)
                choice = _delta(step.index, {"content": step.text}, logprobs=logprobs)
            yield {**head, "choices": [choice]}
        if include_usage:
            yield {**head, "choices": [], "usage": _usage(endings)}

    def _choice(self, index: int, steps: Sequence[Step]) -> Json:
        content = "".join(step.text for step in steps)
        return {
            "index": index,
            "message": {"role": "assistant", "content": content, "refusal": None},
            "logprobs": self._logprobs([token for step in steps for token in step.tokens]),
            "finish_reason": next(step.done.finish_reason for step in steps if step.done),
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        count = self._top_logprobs
        if count is None:
            return None
        content = [
            {**_token(token), "top_logprobs": [_token(t) for t in token.alternatives[:count]]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}


def _delta(index: int, delta: Json, **more: object) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more}


def _token(token: Token) -> Json:
    return {
        "token": token.data.decode(errors="backslashreplace"),
        "logprob": max(_LEAST_LOGPROB, token.logprob),  # in this order, NaN gives the floor too
        "bytes": list(token.data),
    }


def _usage(endings: Sequence[Done]) -> Json:
    """Never the cached tokens, which would hint at what other people have asked."""
    prompt = endings[0].usage.prompt_tokens
    written = sum(done.usage.completion_tokens for done in endings)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
