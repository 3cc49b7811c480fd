"""What a model remembers between requests, within one budget of bytes for all owners."""

import hashlib
import weakref
from collections.abc import Iterable, Sequence

from cachetools import LRUCache
from PIL import Image

from vlm_demo.backends.families.base import Family, Features, View
from vlm_demo.backends.local.engine.decoder import (
    CacheShape,
    KeyValues,
    Mark,
    capacity_for,
    shared_length,
)

# Features are far smaller than the keys and values made from them, and slower to make again.
_FEATURES_SHARE = 1 / 4
_MAX_PREFIXES = 64  # each request is compared with them all
_STRIP_PIXELS = 1 << 18  # hashed at a time, as a copy of a whole picture can be hundreds of MB

# A follow-up usually brings the very same image objects, which the contract says never change.
_digests: dict[int, bytes] = {}


class Caches:
    def __init__(self, shape: CacheShape, budget: int) -> None:
        self.budget = budget
        self._shape = shape
        self._features: LRUCache[bytes, Features] = LRUCache(
            int(budget * _FEATURES_SHARE), lambda features: features.nbytes
        )
        self._prefixes: list[KeyValues] = []  # the least recently used first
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

    def reusable(self, marks: Sequence[Mark], running: Iterable[KeyValues]) -> int:
        return max((shared_length(marks, c.marks) for c in (*self._prefixes, *running)), default=0)

    def start(self, marks: Sequence[Mark], running: Iterable[KeyValues]) -> KeyValues:
        """A cache of the caller's own, holding as many of these tokens as has been read."""
        sources = [*self._prefixes, *running, KeyValues(self._shape)]
        shared, source = max(
            ((shared_length(marks, source.marks), source) for source in sources),
            key=lambda pair: pair[0],
        )
        if shared and source in self._prefixes:
            self._prefixes.remove(source)
            if shared == len(source):
                return source  # what comes back will hold all of this, so no copy is needed
            self._prefixes.append(source)
        return source.head(shared, capacity_for(len(marks)))

    def keep(self, cache: KeyValues) -> None:
        room = self.prefix_budget - self._lent
        if cache.nbytes > room:
            tokens = min(len(cache), max(0, room) // self._shape.token_bytes)
            cache = cache.head(tokens, tokens)
        if not cache.marks:
            return
        longer = (p for p in self._prefixes if p.marks[: len(cache)] == cache.marks)
        cache = next(longer, cache)
        self._prefixes = [p for p in self._prefixes if cache.marks[: len(p)] != p.marks]
        self._prefixes.append(cache)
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


def view_key(family: Family, view: View, owner: str) -> bytes:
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
