"""How long a prompt a served model reads whole: as it was listed, and then as its answers show."""

import re
import time
from collections.abc import Callable

from vlm_demo.backends.families.table import Traits
from vlm_demo.backends.remote import ollama
from vlm_demo.backends.remote.server import Listed

_SMALLEST = 2048  # no server's default is shorter
_LEAST_KEPT = 512  # a lower count is no remnant of a prompt, but a server that does not count
_SMALL_PAGE = 256  # tokens
_REMEMBERED_S = 1800  # not for ever: the server may be started again with more
_STATED = re.compile(r"(?:context|model)(?: length| size| window)? (?:is |of |\()(\d[\d,]{2,})")


class Context:
    def __init__(self, model: Listed, traits: Traits, assumed: int | None, limit: int) -> None:
        """`assumed` is the operator's word for a server that gives none."""
        self._is_ollama = model.owner == ollama.OWNER
        # The engines that list a context refuse what is longer.
        self._may_cut = self._is_ollama or not model.context_tokens
        self._is_guess = not model.context_tokens
        usual = ollama.DEFAULT_CONTEXT_TOKENS if self._is_ollama else traits.context_tokens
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
        may_be_ollama = not fingerprint or ollama.OWNER in fingerprint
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
        if counted < _LEAST_KEPT and not (self._is_ollama or ollama.OWNER in fingerprint):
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
