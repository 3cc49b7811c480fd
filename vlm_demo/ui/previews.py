"""Pictures and downloads for the page, in a folder that only one visitor can open."""

import hashlib
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from vlm_demo.backends.contract import Scaled
from vlm_demo.backends.families import traits_named
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.prompt.planning import Plan
from vlm_demo.tasks.reply import Seen, SeenPicture
from vlm_demo.ui.identity import PREVIEWS, own_folder


class Previews:
    def __init__(self, data_dir: Path) -> None:
        """Make it while handling one of the visitor's events, which tells whose it is."""
        self._folder = own_folder(data_dir, PREVIEWS) / secrets.token_hex(16)
        self._failed: set[Path] = set()  # a page that timed out must not be tried at every redraw

    def url(self, digest: str, which: object, draw: Callable[[], Image.Image]) -> str | None:
        """Of one of a file's pictures, drawn only once. None if it cannot be read or saved."""
        return self._draw_once(self._folder / f"{digest}-{_short(which)}.jpg", draw)

    def keep_scaled(self, plan: Plan) -> None:
        """Draw a plan's pictures as the model gets them, while they are still decoded."""
        seen = Seen.of(plan)
        for view, picture in zip(plan.views, seen.pictures, strict=True):
            for padded in (True, False) if traits_named(seen.family).gives_boxes else (True,):
                path, scaled = self._scaled(seen, picture, padded)
                self._draw_once(path, partial(scaled.draw, view.image))

    def scaled_url(self, seen: Seen, picture: SeenPicture, padded: bool = True) -> str | None:
        """None unless `keep_scaled` has drawn it."""
        path, _ = self._scaled(seen, picture, padded)
        return _url_of(path) if path.exists() else None

    def download(self, entry_id: str, name: str) -> tuple[Path, str]:
        """Where to write one, which goes with its saved entry, and its address."""
        path = self._folder / f"{entry_id}-downloads" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path, _url_of(path)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _scaled(self, seen: Seen, picture: SeenPicture, padded: bool) -> tuple[Path, Scaled]:
        scaled = picture.scaled if padded else Scaled(picture.scaled.size, picture.scaled.size)
        which = picture.caption, picture.box, seen.detail, scaled
        return self._folder / f"{picture.digest}-{_short(which)}.png", scaled

    def _draw_once(self, path: Path, draw: Callable[[], Image.Image]) -> str | None:
        if not (path in self._failed or path.exists()):
            unfinished = path.with_stem(secrets.token_hex(8))
            try:
                image = draw()
                self._folder.mkdir(parents=True, exist_ok=True)
                image.save(unfinished, compress_level=1, quality=85)
                unfinished.replace(path)
            except (VlmDemoError, OSError):
                self._failed.add(path)
        return None if path in self._failed else _url_of(path)


def _short(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def _url_of(path: Path) -> str:
    """Relative, so that it also works behind a proxy that adds a path."""
    return f"gradio_api/file={quote(path.as_posix())}"
