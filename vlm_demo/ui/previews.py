"""Pictures and downloads for the page, in a folder that only one visitor can open."""

import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from vlm_demo.backends.contract import Scaled
from vlm_demo.backends.families import traits_named
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.reply import Seen, SeenPicture
from vlm_demo.ui.identity import current_holder

RECEIVED, _PREVIEWS = "received", "previews"
HELD_FOLDERS = (RECEIVED, _PREVIEWS)  # in `uploads_root`; each has a folder for every holder
_Key = tuple[str, *tuple[object, ...]]  # a file's digest, and then which picture of it


class Previews:
    def __init__(self, root: Path) -> None:
        """Make it while handling one of the visitor's events, which tells whose it is."""
        self._folder = root / current_holder() / secrets.token_hex(16)
        self._failed: set[Path] = set()  # a page that timed out must not be tried at every redraw

    def url(self, key: _Key, draw: Callable[[], Image.Image], exact: bool = False) -> str | None:
        """Draw the picture unless `key` has been drawn; None if it cannot be read or saved."""
        path = self._path(key, exact)
        if path in self._failed:
            return None
        if not path.exists():
            unfinished = path.with_stem(secrets.token_hex(8))
            try:
                image = draw()
                self._folder.mkdir(parents=True, exist_ok=True)
                image.save(unfinished, compress_level=1, quality=85)
                unfinished.replace(path)
            except (VlmDemoError, OSError):
                self._failed.add(path)
                return None
        return _url_of(path)

    def keep_scaled(self, plan: Plan) -> None:
        """Draw a plan's pictures as the model gets them, while they are still decoded."""
        seen = Seen.of(plan)
        for view, picture in zip(plan.views, seen.pictures, strict=True):
            for padded in (True, False) if traits_named(seen.family).gives_boxes else (True,):
                key, scaled = _scaled(seen, picture, padded)
                self.url(key, partial(scaled.draw, view.image), exact=True)

    def scaled_url(self, seen: Seen, picture: SeenPicture, padded: bool = True) -> str | None:
        """None unless `keep_scaled` has drawn it."""
        path = self._path(_scaled(seen, picture, padded)[0], exact=True)
        return _url_of(path) if path.exists() else None

    def _path(self, key: _Key, exact: bool) -> Path:
        name = f"{key[0]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
        return self._folder / f"{name}.{'png' if exact else 'jpg'}"

    def download_url(self, name: str, text: str) -> str | None:
        path = self._folder / hashlib.sha256(text.encode()).hexdigest()[:24] / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError:
            return None
        return _url_of(path)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _scaled(seen: Seen, picture: SeenPicture, padded: bool) -> tuple[_Key, Scaled]:
    scaled = picture.scaled if padded else Scaled(picture.scaled.size, picture.scaled.size)
    return (picture.digest, picture.caption, seen.prompt and seen.prompt.detail, scaled), scaled


def remove_previews(data_dir: Path, digests: Iterable[str]) -> None:
    """The current holder's pictures of these files, from any tab and from before a restart."""
    folder = previews_root(data_dir) / current_holder()
    for digest in digests:
        for path in list(folder.glob(f"*/{digest}-*")):
            with suppress(OSError):
                path.unlink()


def _url_of(path: Path) -> str:
    """Relative, so that it also works behind a proxy that adds a path."""
    return f"gradio_api/file={quote(path.as_posix())}"


def uploads_root(data_dir: Path) -> Path:
    """Gradio's folder. Only what lies in it can be sent to a browser."""
    return (data_dir / "uploads").resolve()


def previews_root(data_dir: Path) -> Path:
    return uploads_root(data_dir) / _PREVIEWS
