"""Names a view by its owner, its pixels and all that decides what the model makes of them."""

import hashlib
import weakref

from PIL import Image

from vlm_demo.backends.families.base import Family, View

_STRIP_PIXELS = 1 << 18  # hashed at a time, as a copy of a whole picture can be hundreds of MB

# A follow-up usually brings the very same image objects, which the contract says never change.
_digests: dict[int, bytes] = {}


def view_key(family: Family, view: View, owner: str) -> bytes:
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
