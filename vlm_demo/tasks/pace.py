"""Progress and time left, for a run's rows or a transcription's pages."""

import time

from vlm_demo.core.events import Status


class Pace:
    """Counts rows, and tells the time left from those that this run has made."""

    def __init__(self, total: int, done: int = 0) -> None:
        self.total, self.done, self.made = total, done, 0
        self._started = self._latest = time.monotonic()

    def note(self, event: object) -> None:
        """Anything but a `Status` is one more done."""
        if not isinstance(event, Status):
            self.done += 1
            self.made += 1
            self._latest = time.monotonic()
        elif not self.made and event.text.startswith(("Loading", "Downloading")):
            self._started = time.monotonic()  # that happens only once

    @property
    def count(self) -> str:
        return f"{self.done:,} of {self.total:,} row{'s' * (self.total != 1)}"

    @property
    def time_left(self) -> str:
        if not self.made or self.done == self.total:
            return ""
        seconds = (self._latest - self._started) / self.made * (self.total - self.done)
        if seconds < 90:
            return f"about {max(1, round(seconds))} s left"
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"about {hours} h {minutes} min left" if hours else f"about {minutes} min left"
