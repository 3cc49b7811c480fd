"""How far chance could have moved a score."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

FEWEST_DOCUMENTS = 6  # with fewer, no test across documents can pass
_Z = 1.959964  # for 95%


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0
    rows: int = 0
    _documents: dict[Hashable, tuple[float, int]] = field(default_factory=dict)  # total and count

    def add(self, *values: float, document: Hashable = None) -> None:
        """Those of one row."""
        self.total += sum(values)
        self.count += len(values)
        self.rows += bool(values)
        if values and document:
            total, count = self._documents.get(document, (0, 0))
            self._documents[document] = total + sum(values), count + len(values)

    @property
    def percent(self) -> float | None:
        return round(100 * self.total / self.count, 2) if self.count else None

    @property
    def interval(self) -> list[float]:
        """Wilson's, at 95%. It errs on the wide side for rows that are partly right."""
        share = min(1, self.total / self.count)
        weight = _Z**2 / self._independent_rows(share)
        spread = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        ends = ((share + weight / 2 + sign * spread) / (1 + weight) for sign in (-1, 1))
        return [round(100 * abs(end), 2) for end in ends]

    def _independent_rows(self, share: float) -> float:
        """Fewer than there are, if those about one document tend to stand or fall together."""
        documents = len(self._documents)
        squares = sum((total - share * count) ** 2 for total, count in self._documents.values())
        if not (FEWEST_DOCUMENTS <= documents < self.rows and squares and 0 < share < 1):
            return self.rows
        variance = squares * documents / (documents - 1) / self.count**2
        return min(self.rows, share * (1 - share) / variance)


def sign_test(better: int, worse: int) -> float:
    """The chance of a split this uneven if neither side were better (McNemar's, exact)."""
    count = better + worse
    whole = math.lgamma(count + 1) - count * math.log(2)
    tail = (
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(better, worse) + 1)
    )
    return min(1.0, 2 * sum(tail))
