"""The backend for a model that runs in this process."""

from vlm_demo.backends.checkpoints.checkpoint import Checkpoint
from vlm_demo.backends.contract import Prepared, Request, Spec, Stream
from vlm_demo.backends.jobs import Job
from vlm_demo.backends.machine.hardware import Hardware
from vlm_demo.backends.worker import Worker
from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits

_CPU_FRAMES = 8  # each frame takes a CPU seconds to read


class LocalBackend:
    """A cheap handle: it holds the processor, and the worker holds any weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        worker: Worker,
        hardware: Hardware,
        limits: Limits,
        notes: tuple[str, ...],
    ) -> None:
        family = self._family = checkpoint.family
        frames = family.max_frames
        self._worker = worker
        self._limits = limits
        self.spec = Spec(
            name=checkpoint.name,
            family=family.title,
            context_tokens=family.context_tokens,
            default_detail="high" if hardware.is_gpu else "medium",
            details=family.details,
            max_frames=frames if hardware.is_gpu else min(frames, _CPU_FRAMES),
            single_picture=family.single_picture,
            notes=(*checkpoint.notes, *notes),
        )

    def prepare(self, request: Request) -> Prepared:
        return self._family.prepare(request)

    def stream(self, request: Request) -> Stream:
        request.sampling.check(self._limits)
        tokens = self.prepare(request).prompt_tokens
        if tokens >= self.spec.context_tokens:
            raise InputError(
                f"The prompt has {tokens:,} tokens, which leaves no room for an answer in"
                f" {self.spec.name}'s context of {self.spec.context_tokens:,}; use fewer pages,"
                " a lower detail or a shorter conversation."
            )
        return self._worker.submit(Job(self.spec.name, self._family, request, tokens))

    def load(self) -> Stream:
        return self._worker.submit(Job(self.spec.name, self._family, None))
