"""`vlm-demo inspect`: how a file is decoded, with no model."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from vlm_demo.cli.options import Json, Pages, Password, with_settings
from vlm_demo.cli.output import print_json, printable, tell
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from PIL import Image

    from vlm_demo.media.file import MediaFile

_VIDEO_FRAMES = 8
Page = tuple[dict[str, Any], "Image.Image | None"]


@with_settings({})
def inspect(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="FILE", help="An image, PDF or video.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write each page there as 1.png, 2.png...")
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Show a file's pages and their upright sizes.

    \b
    Example:
      vlm-demo inspect photo.heic --out decoded
    """
    from vlm_demo.media.reader import MediaReader

    with closing(MediaReader(settings.limits)) as reader:
        media = reader.open(file, file.name or str(file), password)
        found = _frames(media, pages) if media.kind == "video" else _pages(media, pages, bool(out))
        rows = []
        for row, image in found:
            rows.append(row)
            if out and image:
                _save(image, out / f"{row['page']}.png", file)
        notes = list(media.notes)
    for note in notes:
        tell(note)
    if json:
        print_json({"kind": media.kind, "pages": rows, "notes": notes})
        return
    print(printable(f"{media.name}: {media.kind}"))
    unit = "pt" if media.kind == "pdf" else "px"
    for row in rows:
        what = f"frame {row['page']} at {row['time_s']} s" if "time_s" in row else None
        print(f"{what or 'page ' + str(row['page'])}: {row['width']} x {row['height']} {unit}")


def _chosen(pages: str | None, count: int, name: str) -> tuple[int, ...] | range:
    from vlm_demo.media.page_ranges import parse_pages

    return range(1, count + 1) if pages is None else parse_pages(pages, count, name)


def _pages(media: "MediaFile", pages: str | None, wants_pictures: bool) -> Iterator[Page]:
    numbers = _chosen(pages, media.page_count, media.name)
    sizes = media.sizes() if pages is None else [media.size(number) for number in numbers]
    for number, (width, height) in zip(numbers, sizes, strict=True):
        # Only decoding shows that a picture is cut off, so its first page is always decoded.
        decode = wants_pictures or (media.kind == "image" and number == numbers[0])
        row = {"page": number, "width": round(width), "height": round(height)}
        yield row, media.picture(number) if decode else None


def _frames(media: "MediaFile", pages: str | None) -> Iterator[Page]:
    frames = media.frames(_VIDEO_FRAMES)
    for number in _chosen(pages, len(frames), media.name):
        frame = frames[number - 1]
        width, height = frame.image.size
        row = {"page": number, "width": width, "height": height, "time_s": round(frame.time_s, 2)}
        yield row, frame.image


def _save(image: "Image.Image", path: Path, original: Path) -> None:
    try:
        if path.exists() and path.samefile(original):
            raise InputError(f"{original} would be overwritten: choose another --out folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, compress_level=1)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error
