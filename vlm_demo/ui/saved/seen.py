"""The stored form of "What the model saw", which an answer's pages and boxes depend on.

The prompt is left out: it can hold the text of a PDF that is locked with a password.
"""

from vlm_demo.backends.contract import Scaled
from vlm_demo.tasks.saving.forms import Json
from vlm_demo.ui.answer_view import notes_html
from vlm_demo.ui.evidence.seen import Seen, SeenPicture


def write_seen(seen: str) -> Json | None:
    if not isinstance(seen, Seen):
        return None
    pictures = [
        {
            "sha256": picture.digest,
            "page": picture.page,
            "printed": picture.printed,
            "caption": picture.caption,
            "size": list(picture.scaled.size),
            "canvas": list(picture.scaled.canvas),
        }
        for picture in seen.pictures
    ]
    return {"family": seen.family, "pictures": pictures}


def read_seen(form: Json | None) -> str:
    if form is None:
        return ""
    pictures = tuple(
        SeenPicture(
            digest=each["sha256"],
            page=each["page"],
            printed=each["printed"],
            caption=each["caption"],
            scaled=Scaled(tuple(each["size"]), tuple(each["canvas"])),
            url=None,
        )
        for each in form["pictures"]
    )
    lines = [f"{p.caption}, {p.scaled.canvas[0]}×{p.scaled.canvas[1]} pixels" for p in pictures]
    html = (
        f'<details class="seen"><summary>What the model saw</summary>{notes_html(lines)}'
        '<p class="hint">The prompt and the scaled pictures are not saved.</p></details>'
    )
    return Seen.named(html, form["family"], pictures)
