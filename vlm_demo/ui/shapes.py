"""The boxes and points in a Qwen model's answer, drawn on its pictures."""

from collections.abc import Mapping, Sequence

from vlm_demo.backends.families import traits_named
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.boxes import Grounded, Shape, on_picture
from vlm_demo.tasks.evidence import picture_meant
from vlm_demo.tasks.reply import Seen, SeenPicture
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.sheets import placed, sheet_html
from vlm_demo.ui.widgets.tray import Tray

_COLOURS = 6  # as many as documents.css has


def shapes_html(
    tray: Tray, seen: Seen, files: Mapping[str, Attachment], question: str, answer: Grounded
) -> str:
    """The markup never says which picture it means, so unless the words do, the reader chooses."""
    pictures, shapes = seen.pictures, answer.shapes
    urls = [_url(tray, seen, picture, files.get(picture.digest)) for picture in pictures]
    if len(pictures) == 1:
        return _figure(seen, shapes, pictures[0], urls[0]) if urls[0] else _coordinates(shapes)
    names = {digest: file.name for digest, file in files.items()}
    meant = picture_meant(
        f"{question} {answer.prose}",
        [(names.get(picture.digest, ""), picture.page, picture.printed) for picture in pictures],
    )
    choices = "".join(
        f'<label><input type="radio" name="picture-{seen.id}" value="{n}"'
        f"{' checked' * (n == meant)}>"
        f'<img src="{url}" alt="" loading="lazy">{plain(picture.caption)}</label>'
        + _figure(seen, shapes, picture, url)
        for n, (picture, url) in enumerate(zip(pictures, urls, strict=True))
        if url
    )
    ask = "The answer does not say which picture it means. Choose one to draw on."
    legend = f'<legend class="hint">{ask if meant is None else "Drawn on"}</legend>'
    chooser = choices and f'<fieldset class="which-picture">{legend}{choices}</fieldset>'
    return _coordinates(shapes) + chooser


def _url(tray: Tray, seen: Seen, picture: SeenPicture, file: Attachment | None) -> str | None:
    """A saved answer comes back without the pictures that its boxes lie on."""
    url = tray.previews.scaled_url(seen, picture, padded=False)
    if url or file is None or file.kind == "video":
        return url
    page = tray.large_page(file, picture.page, part=picture.box)
    return page[0] if page else None


def _coordinates(shapes: Sequence[Shape]) -> str:
    places = "; ".join(
        f"[{number}] ({shape.left:g}, {shape.top:g})"
        + f" to ({shape.right:g}, {shape.bottom:g})" * (not shape.is_point)
        for number, shape in enumerate(shapes, 1)
    )
    return f'<p class="hint coordinates">The model\'s coordinates: {places}</p>'


def _figure(seen: Seen, shapes: Sequence[Shape], picture: SeenPicture, url: str) -> str:
    scaled, extent = picture.scaled, traits_named(seen.family).box_extent
    colours = list(dict.fromkeys(shape.label for shape in shapes))
    drawn = outside = ""
    for number, shape in enumerate(shapes, 1):
        if mark := on_picture(shape, extent, scaled.size, scaled.canvas):
            drawn += _shape(mark, number, colours.index(mark.label) % _COLOURS)
        else:
            outside += f" [{number}]"
    caption = plain(picture.caption + (outside and f" · outside the picture:{outside}"))
    sheet = sheet_html(url, scaled.size[0] / scaled.size[1], picture.caption, drawn)
    return (
        f'<figure class="grounding">{sheet}<figcaption class="hint">{caption}</figcaption></figure>'
    )


def _shape(shape: Shape, number: int, colour: int) -> str:
    kinds = ["point" if shape.is_point else "box", f"colour-{colour}"]
    kinds += ["high"] * (shape.top < 0.08) + ["far"] * (shape.left > 0.6)  # keeps labels inside
    label = plain(f"{number} {shape.label}".strip())
    place = placed((shape.left, shape.top, shape.right, shape.bottom))
    return f'<div class="shape {" ".join(kinds)}" style="{place}"><b>{label}</b></div>'
