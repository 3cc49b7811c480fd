"""An action on ZeroGPU, whose requests all share one lease."""

from vlm_demo.backends.contract import Backend, Request, Stream
from vlm_demo.backends.zerogpu.lease import Lease
from vlm_demo.tasks.streams import Cancellation


class LeasedAction(Cancellation):
    def __init__(self, owner: str, lease: Lease) -> None:
        super().__init__(owner)
        self._lease = lease

    @classmethod
    def begin(cls, owner: str, lease: Lease) -> "LeasedAction":
        """The whole action ends the lease; its parts do not."""
        action = cls(owner, lease)
        action.on_cancel(lease.end)
        return action

    def expect(self, answers: int, tokens: int) -> None:
        self._lease.expected = max(self._lease.expected, (answers, tokens))

    def start(self, backend: Backend, request: Request) -> Stream:
        with self._lease.as_current():
            return super().start(backend, request)

    def _new_part(self) -> Cancellation:
        return LeasedAction(self.owner, self._lease)
