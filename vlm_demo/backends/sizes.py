"""How big models are, and whether two can be loaded at once. Never touches the network."""

from dataclasses import dataclass

from vlm_demo.backends.checkpoints import downloads
from vlm_demo.backends.load_planning import capacity_of, parameters_of
from vlm_demo.backends.machine.hardware import GB
from vlm_demo.backends.machine.placement import Footprint, placements
from vlm_demo.backends.pool import ModelPool


@dataclass(frozen=True)
class ModelSizes:
    pool: ModelPool
    budget_gb: float | None

    def billion_parameters(self, name: str) -> float | None:
        entry = self.pool.status(name).entry
        parameters = parameters_of(entry, downloads.find_on_disk(entry))
        return parameters and parameters / 1e9

    def fit_together(self, first: str, second: str) -> bool:
        """A model of unknown size counts as fitting: the pool still makes it wait for room."""
        statuses = [self.pool.status(first), self.pool.status(second)]
        needs = {
            (s.entry.source, s.entry.revision, s.entry.adapter, s.quantize): s.memory_gb or 0
            for s in statuses
        }
        if len(needs) == 1:
            return True
        room = dict(capacity_of(self.pool.hardware, self.budget_gb))
        for need_gb in sorted(needs.values(), reverse=True):
            options = placements(Footprint(int(need_gb * GB), 0), room)
            if not options:
                return False
            for device, claim in options[0].claims.items():
                room[device] -= claim
        return True
