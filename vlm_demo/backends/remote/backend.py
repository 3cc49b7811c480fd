"""The backend for a model on a server, which checks that it was read whole and obeyed."""

import json
import logging
import queue
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import jsonschema_rs
from llguidance import LLMatcher, LLTokenizer
from PIL import Image

from vlm_demo.backends.contract import Prepared, Request, Spec, Stream
from vlm_demo.backends.families import Traits, traits_named
from vlm_demo.backends.families.sizing import distinct_details, frames_within
from vlm_demo.backends.grammar import ConstraintError, checked_grammar, read_schema
from vlm_demo.backends.remote.call import Call, ChunkReader, body_for
from vlm_demo.backends.remote.prompt import Pictures, ServerPrompt
from vlm_demo.backends.remote.server import OLLAMA, OLLAMA_CONTEXT_TOKENS, Listed, Server
from vlm_demo.backends.stream import EventStream
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import CutPromptError, InputError, ModelError, TooLongError, VlmDemoError
from vlm_demo.core.events import Done
from vlm_demo.core.limits import Limits
from vlm_demo.core.options import Sampling

_FRAMES = 8
_FRAME = Image.new("1", (640, 360))
_ABORTED = ("abort", "error", "content_filter", "tool_calls", "function_call")
_LENGTH = ("length", "max_tokens", "model_length")
_GIVE_REASONS = ("vllm", "sglang", "ollama", "vlm-demo")  # for the end of every whole answer
_NO_LOGPROBS = "This server gives no log-probabilities, so there is no confidence to show."
_NO_USAGE = "This server reports no usage, so token counts are estimates."
_SMALLEST = 2048  # no server's default is shorter
_LEAST_KEPT = 512  # a lower count is no remnant of a prompt, but a server that does not count
_SMALL_PAGE = 256  # tokens
_REMEMBERED_S = 1800  # not for ever: the server may be started again with more
_STATED = re.compile(r"(?:context|model)(?: length| size| window)? (?:is |of |\()(\d[\d,]{2,})")
# The older ones for a list of `items`, and for `exclusiveMinimum: true`.
_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft4Validator,
)
_log = logging.getLogger(__name__)


class RemoteBackend:
    def __init__(self, entry: ModelEntry, server: Server, model: Listed, limits: Limits) -> None:
        self._entry, self._server, self._limits = entry, server, limits
        self._model = model = server.examined(model)
        self._at = f"The server at {server.address.host}"
        self._lacks: dict[str, bool] = {}
        self._gives_reasons = model.owner in _GIVE_REASONS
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
            details=distinct_details(self._pictures.sizing.shape),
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
            AnswerShape(request)
        return ServerPrompt(request, self._pictures).prepare()

    def as_sent(self, request: Request) -> Request:
        return ServerPrompt(request, self._pictures).as_sent()

    def stream(self, request: Request) -> Stream:
        tokens = self._check(request)
        if request.background:  # a server's caches are its own affair
            return EventStream.finished(tokens)
        room = self._context.answer_room(tokens, request.sampling.max_tokens)
        request = replace(request, sampling=replace(request.sampling, max_tokens=room))
        shape = AnswerShape(request) if request.constrained else None
        call = Call(self._server, request.sampling, owner=request.owner, prompt_tokens=tokens)
        call.may_be_cut = partial(self._context.is_untried, tokens)
        self._server.submit(call, partial(self._work, request, shape, call))
        return EventStream(call)

    def _work(self, request: Request, shape: "AnswerShape | None", call: Call) -> None:
        try:
            prompt = ServerPrompt(request, self._pictures)
            call.run(body_for(prompt, self._model, self._server.top_k_refusal))
            if not call.cancelled.is_set():
                self._check_read_whole(prompt, call)
                call.arrivals.put(self._conclude(request, call.answer, shape))
        except Exception as error:
            # A refusal may quote a schema, and that is a client's text.
            if type(error) is TooLongError and not shape:
                self._context.note_refusal(str(error))
            call.arrivals.put(self._explain(error))
        finally:
            call.may_be_cut = None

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

    def _check_read_whole(self, prompt: ServerPrompt, call: Call) -> None:
        if (usage := call.answer.usage) is None:
            return
        counted, estimate = usage.prompt_tokens, call.prompt_tokens
        least, recount = prompt.least_tokens(), partial(self._recount, prompt.request, call)
        if self._context.was_cut(estimate, least, counted, call.answer.fingerprint, recount):
            with suppress(queue.Empty):  # so that the question can be asked again with less
                while True:
                    call.arrivals.get_nowait()
            raise CutPromptError(
                f"{self._at} read only the last {counted:,} of the prompt's {estimate:,} or so"
                " tokens, so the answer is not to be trusted. Ask again with less; or give its"
                " context in VLM_DEMO_SERVER_CONTEXT_TOKENS."
            )

    def _recount(self, request: Request, first_call: Call) -> int:
        turns = list(request.turns)
        first = next((n for n, turn in enumerate(turns) if turn.role != "system"), 0)
        turns[first] = replace(turns[first], parts=("Hello there. ", *turns[first].parts))
        probe = ServerPrompt(Request(tuple(turns), request.detail, Sampling(1)), self._pictures)
        length = Sampling(request.sampling.max_tokens)  # in case the server ignores the probe's
        call = Call(self._server, length, cancelled=first_call.cancelled)
        with suppress(TooLongError):  # a server that refuses does not cut
            call.run(body_for(probe, self._model, ""))
        return call.answer.usage.prompt_tokens if call.answer.usage else -1

    def _conclude(self, request: Request, answer: ChunkReader, shape: "AnswerShape | None") -> Done:
        server, sampling = self._at, request.sampling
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


class Context:
    """How long a prompt the model reads whole: as it was listed, then as its answers show."""

    def __init__(self, model: Listed, traits: Traits, assumed: int | None, limit: int) -> None:
        """`assumed` is the operator's word for a server that gives none."""
        self._is_ollama = model.owner == OLLAMA
        # The engines that list a context refuse what is longer.
        self._may_cut = self._is_ollama or not model.context_tokens
        self._is_guess = not model.context_tokens
        usual = OLLAMA_CONTEXT_TOKENS if self._is_ollama else traits.context_tokens
        self._listed = min(model.context_tokens or assumed or usual or limit, limit)
        self._shown, self._shown_until = self._listed, 0.0
        self._read_whole = _SMALLEST  # the longest estimate that has proved safe

    @property
    def tokens(self) -> int:
        return self._shown if time.monotonic() < self._shown_until else self._listed

    def answer_room(self, estimate: int, wanted: int) -> int:
        """Ollama makes room for a longer answer by forgetting the start of the prompt."""
        return min(wanted, self.tokens - estimate) if self._is_ollama else wanted

    def note_refusal(self, said: str) -> None:
        if stated := _STATED.search(said):
            self._lower_to(int(stated[1].replace(",", "")))

    def is_untried(self, estimate: int, fingerprint: str) -> bool:
        """Whether this may be an Ollama, perhaps behind a proxy, with less room than the prompt."""
        may_be_ollama = not fingerprint or OLLAMA in fingerprint
        return may_be_ollama and self._is_guess and estimate > self._read_whole

    def was_cut(
        self, estimate: int, least: int, counted: int, fingerprint: str, recount: Callable[[], int]
    ) -> bool:
        """Whether the server read only the end of a prompt in which it `counted` so many tokens.

        A count below the `least` that was expected may only mean cheap pictures. So `recount`
        asks again with a word put in front: a server that drops the front counts the same.
        """
        if not self._may_cut or estimate <= self._read_whole:
            return False
        if counted < _LEAST_KEPT and not (self._is_ollama or OLLAMA in fingerprint):
            return False
        if self.is_untried(estimate, fingerprint):
            least = estimate - _SMALL_PAGE
        if least <= counted < self.tokens - 1:
            return False
        if recount() != counted:
            self._read_whole = estimate
            return False
        self._lower_to(min(estimate, max(_SMALLEST, 1 << (counted - 1).bit_length())))
        return True

    def _lower_to(self, tokens: int) -> None:
        self._shown, self._shown_until = min(self.tokens, tokens), time.monotonic() + _REMEMBERED_S


class AnswerShape:
    """A JSON schema or a pattern, which some servers take and then ignore."""

    def __init__(self, request: Request) -> None:
        """Raises `InputError` for a schema or pattern that cannot be used."""
        sampling = request.sampling
        self._grammar = checked_grammar(sampling, opening="", owner=request.owner)
        self._schema = _validator(sampling.json_schema) if sampling.json_schema else None
        self.title = "JSON schema" if sampling.json_schema else "regex"

    def allows(self, text: str, whole: bool) -> bool:
        """An answer that is not `whole` need only have begun well."""
        if self._schema is None:
            return _matches(self._grammar, text, whole)
        # Not by the grammar, which knows one order of keys and one way to escape.
        if not whole:
            any_json = LLMatcher.grammar_from_json_schema("{}")
            return _matches(any_json, text.strip().partition("\\")[0], whole)
        try:
            return self._schema.is_valid(json.loads(text))
        except ValueError:
            return False


def _validator(text: str) -> jsonschema_rs.Validator:
    """Patterns run in linear time, and no reference is fetched: a schema may be a client's."""
    schema = read_schema(text)
    for draft in _DRAFTS:
        with suppress(ValueError):
            patterns = jsonschema_rs.RegexOptions()
            return draft(schema, validate_formats=True, pattern_options=patterns, offline=True)
    raise ConstraintError("The JSON schema cannot be enforced: it follows no one draft.")


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def _matches(grammar: str, text: str, whole: bool) -> bool:
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    consumed = matcher.consume_tokens(list(text.encode(errors="replace")))
    return consumed and (not whole or matcher.is_accepting())
