"""Finds stop strings in an answer that arrives in pieces. Free of torch."""

from collections.abc import Iterable


class StopFinder:
    """Holds back any text that may yet become a stop string, so that none is ever half shown.

    The first stop string to be complete wins, however the text is split into pieces.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._held = ""
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Give the text that is now certain to be part of the answer."""
        if self.stopped:
            return ""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self._held, self.stopped = "", True
            return text[: min(found)[1]]
        certain = next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Give what was held back, once the answer has ended for another reason."""
        held, self._held = self._held, ""
        return held

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
