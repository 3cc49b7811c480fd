"""The backend for a model on a server."""

import logging
import queue
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial

from PIL import Image

from vlm_demo.backends.contract import Prepared, Request, Spec, Stream
from vlm_demo.backends.families.table import frames_within, traits_named
from vlm_demo.backends.remote.answer import Answer
from vlm_demo.backends.remote.call import Body, Call, body_for
from vlm_demo.backends.remote.context import Context
from vlm_demo.backends.remote.prompt import Pictures, Prompt
from vlm_demo.backends.remote.server import Listed, Server
from vlm_demo.backends.remote.shapes import Shape
from vlm_demo.backends.stream import EventStream, Ticket
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import CutPromptError, InputError, ModelError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import Sampling

_FRAMES = 8
_HELD_S = 2  # of an answer to a prompt that may have been cut
_FRAME = Image.new("1", (640, 360))
_ABORTED = ("abort", "error", "content_filter", "tool_calls", "function_call")
_LENGTH = ("length", "max_tokens", "model_length")
_GIVE_REASONS = ("vllm", "sglang", "ollama", "vlm-demo")  # for the end of every whole answer
_NO_LOGPROBS = "This server gives no log-probabilities, so there is no confidence to show."
_NO_USAGE = "This server reports no usage, so token counts are estimates."
_log = logging.getLogger(__name__)


class _Exchange(Ticket):
    def __init__(self, server: Server, context: Context, request: Request, tokens: int) -> None:
        super().__init__(owner=request.owner, prompt_tokens=tokens)
        self._line, self._context = server.line, context
        self.answer = Answer(request.sampling, tokens, self.arrivals.put)
        self.call = Call(server, self.answer, request.sampling.max_tokens)
        self.judged = False

    def describe_wait(self) -> str:
        own = "Writing the answer" if self.answer.begun else self.call.status
        return self._line.describe_wait(self) or own

    def done_so_far(self) -> Done:
        return self.answer.done("cancelled")

    def awaits_verdict(self) -> bool:
        return self.started and not self.call.accepted

    def is_held(self) -> bool:
        """Only the usage shows a cut, and that comes last."""
        answer = self.answer
        if self.judged or not self._context.is_untried(self.prompt_tokens, answer.fingerprint):
            return False
        return bool(answer.finish_reason) or answer.age_s < _HELD_S

    def take_back(self) -> None:
        with suppress(queue.Empty):
            while True:
                self.arrivals.get_nowait()


class RemoteBackend:
    def __init__(self, entry: ModelEntry, server: Server, model: Listed, limits: Limits) -> None:
        self._server = server
        self._model = model
        self._limits = limits
        self._lacks: dict[str, bool] = {}
        self._gives_reasons = model.owner in _GIVE_REASONS
        self._entry = entry
        self.traits = traits_named(entry.family, model.root, model.name, model.architecture)
        self._pictures = Pictures(self.traits, model.owner)
        assumed = server.settings.context_tokens
        self._context = Context(model, self.traits, assumed, limits.context_tokens)

    @property
    def spec(self) -> Spec:
        """The context shrinks when the server shows that it has less."""
        frame = self._pictures.show(_FRAME, "low", several=True)
        return Spec(
            name=self._entry.name,
            family=self.traits.title or self._entry.family or "A server's model",
            context_tokens=self._context.tokens,
            default_detail="medium",
            details=self._pictures.details,
            max_frames=frames_within(self._context.tokens, frame.tokens, _FRAMES),
            single_picture=self.traits.single_picture,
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
            Shape(request)
        return Prompt(request, self._pictures).prepare()

    def as_sent(self, request: Request) -> Request:
        return Prompt(request, self._pictures).as_sent()

    def stream(self, request: Request) -> Stream:
        tokens = self._check(request)
        if request.background:  # a server's caches are its own affair
            return EventStream.finished(tokens)
        room = self._context.answer_room(tokens, request.sampling.max_tokens)
        request = replace(request, sampling=replace(request.sampling, max_tokens=room))
        shape = Shape(request) if request.constrained else None
        exchange = _Exchange(self._server, self._context, request, tokens)
        self._server.submit(exchange, partial(self._work, request, shape, exchange))
        return EventStream(exchange)

    def _work(self, request: Request, shape: Shape | None, exchange: _Exchange) -> None:
        answer, cancelled = exchange.answer, exchange.cancelled
        try:
            try:
                exchange.call.run(self._body(request), cancelled)
            finally:
                answer.flush()
            self._check_read_whole(request, exchange.prompt_tokens, answer, cancelled)
            if not cancelled.is_set():
                exchange.arrivals.put(self._conclude(request, answer, shape))
        except Exception as error:
            if isinstance(error, CutPromptError):
                exchange.take_back()  # so that the question can be asked again with less
            # A refusal may quote a schema, and that is a client's text.
            elif isinstance(error, TooLongError) and not shape:
                self._context.note_refusal(str(error))
            exchange.arrivals.put(self._explain(error))
        finally:
            exchange.judged = True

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
            raise TooLongError(
                f"The prompt has about {tokens:,} tokens, which leaves no room for an answer in"
                f" {name}'s context of {context:,}; use fewer pages, a lower detail or a shorter"
                " conversation."
            )
        return tokens

    def _body(self, request: Request) -> Body:
        return body_for(Prompt(request, self._pictures), self._model, self._server.top_k_refusal)

    def _check_read_whole(
        self, request: Request, estimate: int, answer: Answer, cancelled: threading.Event
    ) -> None:
        def recount() -> int:
            turns = list(request.turns)
            first = next((n for n, turn in enumerate(turns) if turn.role != "system"), 0)
            turns[first] = replace(turns[first], parts=("Hello there. ", *turns[first].parts))
            probe = Request(tuple(turns), request.detail, Sampling(1))
            reply = Answer(probe.sampling, 0, lambda _: None)
            with suppress(TooLongError):  # a server that refuses does not cut
                Call(self._server, reply, answer_length).run(self._body(probe), cancelled)
            return reply.usage.prompt_tokens if reply.usage else -1

        if answer.usage is None or cancelled.is_set():
            return
        counted, answer_length = answer.usage.prompt_tokens, request.sampling.max_tokens
        least = Prompt(request, self._pictures).least_tokens()
        if self._context.was_cut(estimate, least, counted, answer.fingerprint, recount):
            raise CutPromptError(
                f"The server at {self._server.address.host} read only the last {counted:,} of the"
                f" prompt's {estimate:,} or so tokens, so the answer is not to be trusted. Ask"
                " again with less; or give its context in VLM_DEMO_SERVER_CONTEXT_TOKENS."
            )

    def _conclude(self, request: Request, answer: Answer, shape: Shape | None) -> Done:
        server, sampling = f"The server at {self._server.address.host}", request.sampling
        reason = "stop" if answer.stopped else answer.finish_reason
        self._gives_reasons |= bool(answer.finish_reason)
        if not reason and self._gives_reasons:
            raise ModelError(f"{server} did not finish its stream. The answer is incomplete.")
        if not reason:  # this is how it ends them all, so only the count can show a cut
            written = answer.done("stop").usage.completion_tokens
            reason = "length" if written >= sampling.max_tokens else "stop"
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
