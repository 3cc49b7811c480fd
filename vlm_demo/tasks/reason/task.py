"""Direct answer and chains side by side, then a summary that sees the chains and the picture."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.messages import Message
from vlm_demo.core.options import ChatOptions
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.chat import ChatTask
from vlm_demo.tasks.reason.chain import parse_chain
from vlm_demo.tasks.reason.model_calls import ModelCalls
from vlm_demo.tasks.reason.prompts import Prompts
from vlm_demo.tasks.reason.reasoner import ChainEvent, free_chain, guided_chain
from vlm_demo.tasks.reason.run import Draft, ReasonRun
from vlm_demo.tasks.reason.summariser import summarise
from vlm_demo.tasks.reply import Reply, follow
from vlm_demo.tasks.streams import Action

MAX_CHAINS = 5
_FOLLOWS_FORMATS_FROM_BILLIONS = 3.0
_SAMPLING_TEMPERATURE = 0.7


@dataclass(frozen=True)
class ReasonOptions:
    model: str
    summary_model: str
    chat: ChatOptions
    prompts: Prompts
    passwords: Mapping[str, str]


def new_run(
    question: Message, options: ReasonOptions, chains: int = 1, given: str | None = None
) -> ReasonRun:
    """`given` is a chain from elsewhere, to be summarised in place of the model's own."""
    if not 1 <= chains <= MAX_CHAINS:
        raise InputError(f"The number of chains must be from 1 to {MAX_CHAINS}, not {chains}.")
    drafts = [Draft(reply=Reply(options.model)) for _ in range(chains)]
    if given is not None:
        drafts = [Draft(parse_chain(given))]
    run = ReasonRun(question, Reply(options.model), drafts, Reply(options.summary_model))
    if given is None:
        return run
    if not run.chains:
        raise InputError("The chain holds only tags or markers, and no step to summarise.")
    return replace(run, origin="Supplied chain")


@dataclass(frozen=True)
class ReasonTask:
    chat: ChatTask
    billion_parameters: Callable[[str], float | None]

    def advance(
        self, run: ReasonRun, options: ReasonOptions, action: Action
    ) -> Iterator[list[Plan]]:
        """Write what `run` lacks, in place. Yields a few times a second, with any new plans."""

        def calls(model: str, chat: ChatOptions = options.chat) -> ModelCalls:
            return ModelCalls(self.chat, model, run.question, chat, options.passwords, action)

        unwritten = sum(not reply.finished for reply in run.replies)
        action.expect(unwritten, options.chat.sampling.max_tokens)
        try:
            work: list[tuple[Reply | Draft, Iterable[ChainEvent]]] = []
            if not run.direct.finished:
                work.append((run.direct, calls(options.model).reply("{question}", checked=True)))
            for index, draft in enumerate(run.drafts):
                if draft.unwritten:
                    reasoner = calls(options.model, _varied(options.chat, index))
                    work.append((draft, self._chain(reasoner, draft, options.prompts)))
            if run.summary:
                run.summary.status = "Waiting for the chain"
            yield from follow(work, action)
            if run.summary and not action.cancelled:
                summary = self._summary(calls(options.summary_model), run, options.prompts)
                yield from follow([(run.summary, summary)], action)
        finally:
            run.stop()

    def _chain(self, calls: ModelCalls, draft: Draft, prompts: Prompts) -> Iterator[ChainEvent]:
        kept = draft.chain.steps
        yield Status(f"Preparing {calls.model}")
        if prompts.reasoner is None and self._is_guided(calls):
            yield from guided_chain(calls, kept)
        else:
            yield from free_chain(calls, prompts.reasoner, kept, draft.opening)

    def _summary(self, calls: ModelCalls, run: ReasonRun, prompts: Prompts) -> Iterator[ChainEvent]:
        if not run.chains:
            raise VlmDemoError("There is no chain to summarise.")
        yield Status(f"Preparing {calls.model}")
        yield from summarise(calls, run, prompts.summariser, self._is_guided(calls))

    def _is_guided(self, calls: ModelCalls) -> bool:
        """Asking the backend comes first, since that fetches the description with the size."""
        size = self.billion_parameters(calls.model) if calls.continues else None
        return size is not None and size < _FOLLOWS_FORMATS_FROM_BILLIONS


def _varied(options: ChatOptions, index: int) -> ChatOptions:
    """Chains after the first are sampled, or they would all be alike; greedy stays repeatable."""
    sampling = options.sampling
    if not index or (sampling.temperature and sampling.seed is None):
        return options
    temperature = sampling.temperature or _SAMPLING_TEMPERATURE
    seed = ((sampling.seed or 0) + index) % 2**63
    return replace(options, sampling=replace(sampling, temperature=temperature, seed=seed))
