"""What either engine remembers between requests, within one budget of bytes for all owners."""

import hashlib
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from cachetools import LRUCache
from PIL import Image

from vlm_demo.backends.families.base import Family, Features, Prompt, View

# A token's id or, for a placeholder, the key of its picture. The first comes with its owner.
Mark = int | bytes | tuple[str, int | bytes]

# Features are far smaller than the keys and values made from them, and slower to make again.
_FEATURES_SHARE = 1 / 4
_MAX_PREFIXES = 64  # each request is compared with them all
_STRIP_PIXELS = 1 << 18  # hashed at a time, as a copy of a whole picture can be hundreds of MB

# A follow-up usually brings the very same image objects, which the contract says never change.
_digests: dict[int, bytes] = {}


class Prefix(ABC):
    """What a model has made of one run of tokens."""

    marks: list[Mark]
    divisible = True  # whether its first tokens are of use without the rest

    def __len__(self) -> int:
        return len(self.marks)

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    def token_bytes(self) -> int:
        return math.ceil(self.nbytes / len(self))

    @abstractmethod
    def head(self, tokens: int, room: int = 0) -> Self:
        """A copy of the first tokens, which is about to grow to `room`."""

    def shared_with(self, marks: Sequence[Mark]) -> int:
        shared = shared_length(marks, self.marks)
        return shared if self.divisible or shared == len(self) else 0


P = TypeVar("P", bound=Prefix)


class Caches(Generic[P]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._features: LRUCache[bytes, Features] = LRUCache(
            int(budget * _FEATURES_SHARE), lambda features: features.nbytes
        )
        self._prefixes: list[P] = []  # the least recently used first
        self._lent = 0

    @property
    def nbytes(self) -> int:
        return int(self._features.currsize) + sum(prefix.nbytes for prefix in self._prefixes)

    @property
    def prefix_budget(self) -> int:
        return self.budget - int(self._features.currsize)

    def features(self, key: bytes) -> Features | None:
        return self._features.get(key)

    def keep_features(self, key: bytes, features: Features) -> None:
        if features.nbytes <= self._features.maxsize:
            self._features[key] = features
            self._trim()

    def reusable(self, marks: Sequence[Mark], running: Iterable[P] = ()) -> int:
        return max((each.shared_with(marks) for each in (*self._prefixes, *running)), default=0)

    def start(self, marks: Sequence[Mark], running: Iterable[P] = ()) -> P | None:
        """A prefix of the caller's own, holding as many of these tokens as has been read."""
        sources = (*self._prefixes, *running)
        source = max(sources, key=lambda each: each.shared_with(marks), default=None)
        if source is None or not (shared := source.shared_with(marks)):
            return None
        if source in self._prefixes:
            self._prefixes.remove(source)
            if source.divisible and shared == len(source):
                return source  # what comes back will hold all of this, so no copy is needed
            self._prefixes.append(source)
        return source.head(shared, len(marks))

    def keep(self, prefix: P) -> None:
        room = max(0, self.prefix_budget - self._lent)
        if prefix.marks and prefix.divisible and prefix.nbytes > room:
            prefix = prefix.head(min(len(prefix), room // prefix.token_bytes))
        if not prefix.marks or prefix.nbytes > room:
            return
        longer = (p for p in self._prefixes if p.shared_with(prefix.marks) == len(prefix))
        prefix = next(longer, prefix)
        self._prefixes = [p for p in self._prefixes if prefix.shared_with(p.marks) < len(p)]
        self._prefixes.append(prefix)
        self._trim()

    def lend(self, size: int) -> None:
        """Leave this much of the budget to the sequences that are running."""
        self._lent = size
        self._trim()

    def clear(self) -> None:
        self._features.clear()
        self._prefixes.clear()

    def _trim(self) -> None:
        del self._prefixes[:-_MAX_PREFIXES]
        while self._prefixes and self.nbytes + self._lent > self.budget:
            del self._prefixes[0]


@dataclass(eq=False)
class Sight:
    """A view in its place in a prompt."""

    view: View
    key: bytes
    places: list[int]  # of the tokens that its features replace
    features: Features | None = None


def marked(family: Family, prompt: Prompt, owner: str) -> tuple[list[Mark], list[Sight]]:
    sights = [
        Sight(view, _view_key(family, view, owner), places)
        for view, places in zip(prompt.views, family.places(prompt), strict=True)
    ]
    keys = {place: sight.key for sight in sights for place in sight.places}
    first, *rest = (keys.get(place, token) for place, token in enumerate(prompt.token_ids))
    # Two owners never start alike, so neither can tell from its speed what the other sent.
    return [(owner, first), *rest], sights


def shared_length(one: Sequence[Mark], other: Sequence[Mark]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _view_key(family: Family, view: View, owner: str) -> bytes:
    """Names a view by its owner, its pixels and all that decides what the model makes of them."""
    settings = repr((owner, family.preprocessing, view.kind, view.layout)).encode()
    return hashlib.sha256(b"".join([settings, *map(_digest, view.images)])).digest()


def _digest(image: Image.Image) -> bytes:
    if id(image) not in _digests:
        digest = hashlib.sha256(repr((image.mode, image.size, image.getpalette())).encode())
        rows = max(1, _STRIP_PIXELS // image.width)
        for top in range(0, image.height, rows):
            digest.update(
                image.crop((0, top, image.width, min(top + rows, image.height))).tobytes()
            )
        _digests[id(image)] = digest.digest()
        weakref.finalize(image, _digests.pop, id(image), None)
    return _digests[id(image)]
