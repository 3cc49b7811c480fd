"""What a tab shows before its first question."""

import base64
import io
from collections.abc import Sequence
from contextlib import closing

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.limits import Limits
from vlm_demo.media.reader import MediaReader
from vlm_demo.ui.assets import Example
from vlm_demo.ui.widgets.files_view import thumbnail_html
from vlm_demo.ui.widgets.markdown import plain

_THUMBNAIL_PIXELS = 120_000


def welcome_html(heading: str, invitation: str, examples: Sequence[Example]) -> str:
    with closing(MediaReader(Limits())) as reader:
        cards = "".join(
            f'<button type="button" class="example">{thumbnail_html(_inline(example, reader))}'
            f"<span>{plain(example.question)}</span></button>"
            for example in examples
        )
    return (
        f'<div class="welcome"><h2>{heading}</h2><p>{invitation}</p>'
        f'<div class="example-cards">{cards}</div></div>'
    )


def _inline(example: Example, reader: MediaReader) -> str | None:
    """An operator's example may be a large photo, or a PDF with no thumbnail of its own."""
    try:
        image = reader.open(example.thumbnail, example.thumbnail.name).picture(1, _THUMBNAIL_PIXELS)
    except VlmDemoError:
        return None
    data = io.BytesIO()
    image.save(data, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
