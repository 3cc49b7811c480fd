"""The backend for a model that runs in this process."""

from vlm_demo.backends.checkpoints.checkpoint import Checkpoint
from vlm_demo.backends.contract import Prepared, Request, Spec, Stream
from vlm_demo.backends.grammar import checked_grammar
from vlm_demo.backends.local.jobs import Job
from vlm_demo.backends.local.load_planning import Setup
from vlm_demo.backends.local.sampler import constraint_for
from vlm_demo.backends.local.worker import Worker
from vlm_demo.backends.stream import EventStream
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import Settings

_CPU_FRAMES = 8  # each frame takes a CPU seconds to read


class LocalBackend:
    """A cheap handle: it holds the processor, and the worker holds any weights."""

    def __init__(
        self, checkpoint: Checkpoint, worker: Worker, setup: Setup, settings: Settings
    ) -> None:
        family = self._family = checkpoint.family
        hardware, fast = setup.hardware, setup.engine.value == "fast"
        frames = family.max_frames
        self._worker = worker
        self._limits = settings.limits
        self._reads_ahead = fast and settings.cache_mb > 0
        self.spec = Spec(
            name=checkpoint.name,
            family=family.title,
            context_tokens=family.context_tokens,
            default_detail="high" if hardware.is_gpu else "medium",
            details=family.details,
            max_frames=frames if hardware.is_gpu else min(frames, _CPU_FRAMES),
            single_picture=family.single_picture,
            continues=family.continues,
            notes=(
                *checkpoint.notes,
                *setup.dtype.notes,
                *setup.attention.notes,
                *setup.engine.notes,
            ),
            engine="fast" if fast else "reference",
        )

    def prepare(self, request: Request) -> Prepared:
        if request.constrained:
            request.sampling.check(self._limits)
            checked_grammar(request.sampling, self._family.before_answer, request.owner)
        return self._family.prepare(request)

    def stream(self, request: Request) -> Stream:
        request.sampling.check(self._limits)
        job = Job(self.spec.name, self._family, request, self._family.prompt(request))
        tokens = job.prompt_tokens
        if tokens >= self.spec.context_tokens:
            raise InputError(
                f"The prompt has {tokens:,} tokens, which leaves no room for an answer in"
                f" {self.spec.name}'s context of {self.spec.context_tokens:,}; use fewer pages,"
                " a lower detail or a shorter conversation."
            )
        self._check_forced(request.forced_tokens, self.spec.context_tokens - tokens)
        if request.background and not self._reads_ahead:
            return EventStream.finished(tokens)
        job.constraint = constraint_for(self._family, request)
        return self._worker.submit(job)

    def load(self) -> Stream:
        return self._worker.submit(Job(self.spec.name, self._family, None))

    def _check_forced(self, token_ids: tuple[int, ...], room: int) -> None:
        name, most = self.spec.name, min(room, self._limits.new_tokens)
        if len(token_ids) > most:
            raise InputError(
                f"{name} has room for {most:,} more tokens, not {len(token_ids):,}; force fewer."
            )
        known = range(self._family.config.get_text_config().vocab_size)
        if unknown := [token_id for token_id in token_ids if token_id not in known]:
            raise InputError(f"{name} has no token {unknown[0]}; force ids from 0 to {known[-1]}.")
