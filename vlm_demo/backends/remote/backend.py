"""The backend for a model on a server."""

import logging
import threading
from functools import partial

from vlm_demo.backends.contract import Prepared, Request, Spec, Stream, Turn
from vlm_demo.backends.remote import prompt
from vlm_demo.backends.remote.answer import Answer
from vlm_demo.backends.remote.body import body_for
from vlm_demo.backends.remote.call import Call
from vlm_demo.backends.remote.line import Place
from vlm_demo.backends.remote.server import Listed, Server
from vlm_demo.backends.remote.shapes import Shape
from vlm_demo.backends.remote.stream import Arrivals, RemoteStream
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import InputError, ModelError, VlmDemoError
from vlm_demo.core.events import Done
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import DETAILS, Sampling

_FRAMES = 8
_ONE_PICTURE_FAMILIES = ("LLaVA-1.5", "LLaVA-NeXT")
_ABORTED = ("abort", "error", "content_filter", "tool_calls", "function_call")
_LENGTH = ("length", "max_tokens", "model_length")
_NO_LOGPROBS = "This server gives no log-probabilities, so there is no confidence to show."
_NO_USAGE = "This server reports no usage, so token counts are estimates."
_NO_REASON = "This server does not say why an answer ended, so one may be incomplete."
_log = logging.getLogger(__name__)


class RemoteBackend:
    def __init__(self, entry: ModelEntry, server: Server, model: Listed, limits: Limits) -> None:
        self._server = server
        self._model = model
        self._limits = limits
        self._lacks: dict[str, bool] = {}
        self.spec = Spec(
            name=entry.name,
            family=entry.family or "A server's model",
            context_tokens=min(
                model.context_tokens or limits.context_tokens, limits.context_tokens
            ),
            default_detail="medium",
            details=DETAILS,
            max_frames=_FRAMES,
            single_picture=entry.family in _ONE_PICTURE_FAMILIES,
            engine="server",
            continues=False,
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What the server has turned out not to offer."""
        listed = self._server.models()
        # Not refused: some servers answer to names that they do not list.
        unlisted = f"The server may not know {self._model.name}: {self._server.offer()}."
        lacks = (note for note, lacking in list(self._lacks.items()) if lacking)
        return (*([unlisted] if listed and self._model.name not in listed else []), *lacks)

    @property
    def counts_tokens(self) -> bool:
        """Whether the last answer's usage was the server's own."""
        return self._lacks.get(_NO_USAGE) is False

    def prepare(self, request: Request) -> Prepared:
        if request.constrained:  # refused before any page is rendered
            request.sampling.check(self._limits)
            Shape(request.sampling)
        return prompt.prepare(request)

    def stream(self, request: Request) -> Stream:
        sampling, tokens = request.sampling, self._check(request)
        shape = Shape(sampling) if request.constrained else None
        arrivals = Arrivals()
        answer = Answer(sampling, tokens, arrivals.put)
        call = Call(self._server, answer, sampling.max_tokens)
        cancelled = threading.Event()  # `work` must not hold its place: a cycle keeps the pictures

        def work() -> None:
            try:
                try:
                    call.run(body_for(request, self._model), cancelled)
                finally:
                    answer.flush()
                if not cancelled.is_set():
                    arrivals.put(self._conclude(request, answer, shape))
            except Exception as error:
                arrivals.put(self._explain(error))

        def describe() -> str:
            if (ahead := self._server.line.ahead_of(place)) is not None:
                return f"Waiting for its turn{f', behind {ahead}' if ahead else ''}"
            return "Writing the answer" if answer.begun else call.status

        def awaits_verdict() -> bool:
            return not call.accepted and self._server.line.ahead_of(place) is None

        place = Place(request.owner, work, cancelled)
        if request.background:  # a server's caches are its own affair
            arrivals.put(answer.done("stop"))
        else:
            self._server.line.join(place)
        so_far = partial(answer.done, "cancelled")
        return RemoteStream(arrivals, place.cancelled, describe, so_far, awaits_verdict)

    def load(self) -> Stream:
        """There is nothing to load."""
        return self.stream(Request((Turn("user", ()),), "low", Sampling(1), background=True))

    def _check(self, request: Request) -> int:
        """Returns the prompt's length."""
        name, context = self.spec.name, self.spec.context_tokens
        request.sampling.check(self._limits)
        if request.forced_tokens:
            raise InputError(f"{name} runs on a server, where nothing can force its tokens.")
        if request.answer_prefix:
            raise InputError(f"{name} runs on a server, which cannot continue a begun answer.")
        tokens = self.prepare(request).prompt_tokens
        if tokens >= context:
            raise InputError(
                f"The prompt has about {tokens:,} tokens, which leaves no room for an answer in"
                f" {name}'s context of {context:,}; use fewer pages, a lower detail or a shorter"
                " conversation."
            )
        return tokens

    def _conclude(self, request: Request, answer: Answer, shape: Shape | None) -> Done:
        server, sampling = f"The server at {self._server.address.host}", request.sampling
        reason = "stop" if answer.stopped else answer.finish_reason
        self._lacks[_NO_REASON] = not reason
        if not reason and answer.usage:
            reason = "length" if answer.usage.completion_tokens >= sampling.max_tokens else "stop"
        if reason in _ABORTED:
            raise ModelError(f'{server} gave up with "{reason}". The answer is incomplete.')
        # A stop string may end the answer early, and the server does not say if one did.
        whole = reason not in _LENGTH and not sampling.stop
        if shape and not shape.allows(answer.text, whole):
            raise InputError(
                f"{server} did not enforce the {shape.title}: its answer does not match. Use a"
                " server that supports structured output, or a local model."
            )
        if answer.begun and not answer.overran:
            self._lacks[_NO_USAGE] = answer.usage is None
            if request.top_logprobs:
                self._lacks[_NO_LOGPROBS] = not answer.scored_tokens
        return answer.done("length" if reason in _LENGTH else "stop")

    def _explain(self, error: Exception) -> VlmDemoError:
        """A fresh exception, because a library's own may quote a secret."""
        if isinstance(error, VlmDemoError):
            return type(error)(*error.args)
        cause = f"{type(error).__name__}: {self._server.address.quotable(str(error))}"
        _log.error("Calling a server failed (%s)", type(error).__name__)
        return ModelError(f"{self.spec.name} failed ({cause}); try again.")
