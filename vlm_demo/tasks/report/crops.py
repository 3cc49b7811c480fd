"""The part of a run's document that a value came from."""

from collections.abc import Sequence

from PIL import Image

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.media.crops import marked_crop
from vlm_demo.prompt.files import Files
from vlm_demo.tasks.batch.datasets import Locate
from vlm_demo.tasks.report.comparison import Crop

_WHOLE_PAGE_PIXELS = 400_000


def cropper(files: Files, locate: Locate, password: str | None = None) -> Crop:
    """It gives the whole page where there is no box, and nothing for a file that is gone."""

    def crop(name: str, page: int, box: Sequence[float] | None) -> Image.Image | None:
        apart = files.apart()
        try:
            attachment = apart.attach_unread(locate(name), name, password)
            media = apart.open(attachment, {attachment.digest: password} if password else {}).media
            if box:
                return marked_crop(media, page, (box[0], box[1], box[2], box[3]))
            return media.picture(page, _WHOLE_PAGE_PIXELS) if media.page_count == 1 else None
        except VlmDemoError:
            return None

    return crop
