"""Whether a line in the margin is a running header or footer: one that other pages repeat."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from vlm_demo.core.errors import VlmDemoError
from vlm_demo.documents import ocr
from vlm_demo.documents.layout.blocks import Block
from vlm_demo.media.file import MediaFile

NEARBY = (-2, 2, -1, 1)  # pages; left and right ones often differ
SAME_PLACE = 0.015  # of the page's height
MARGIN_KINDS = ("page-header", "page-footer")
OUTER = 0.2  # of the page; further in, the layout model's header is more often a title or a total

_FRONT_MATTER = 30  # pages by which the printed numbers may run ahead of the file's
_TOKEN = re.compile(r"\d{1,9}|[^\W\d]+")
_NUMBER_LABEL = r"(?i)(?<!page )(?:\bn[or°º]\.?|\bnumber|[#№])[ :]*"
_REFERENCE = re.compile(r"(?!(?:19|20)\d\d$)\d{3,}")  # a number that is no year
_PIXELS = 3_000_000


def is_repeat(text: str, other: str, step: int, page_count: int) -> bool:
    """But for the page number, `step` pages on. Any other change, as to an invoice's, is news."""
    ours, theirs = Counter(_TOKEN.findall(text)), Counter(_TOKEN.findall(other))
    if step > 0 and any(map(_REFERENCE.fullmatch, ours & theirs)):
        return False  # or an account that heads every page would be on none
    changed = [*(ours - theirs).elements(), *(theirs - ours).elements()]
    if len(changed) != 2 or ours.total() != theirs.total():
        return not changed and (bool(ours) or text == other)
    if not all(map(str.isdecimal, changed)) or changed[0] not in re.split("[ /|]", text):
        return False
    if re.search(rf"{_NUMBER_LABEL}{changed[0]}\b", text):  # invoices are numbered in turn too
        return False
    number, next_number = map(int, changed)
    comes_first = text.split()[0] == changed[0] or other.split()[0] == changed[1]
    return next_number - number == step and (comes_first or number <= page_count + _FRONT_MATTER)


def checked_by_ocr(block: Block, media: MediaFile, page: int, turn: int) -> Block:
    """A scan's neighbours have no text to compare with, so the same patch of each is read."""
    left, top, right, bottom = block.box
    if block.is_running or block.kind not in MARGIN_KINDS or min(bottom, 1 - top) > OUTER:
        return block
    for step in (step for step in NEARBY if 1 <= page + step <= media.page_count):
        with suppress(VlmDemoError):  # a broken page is reported in its own turn
            picture = ocr.page_picture(media, page + step, _PIXELS).rotate(turn, expand=True)
            (width, height), slack = picture.size, SAME_PLACE * picture.height
            patch = (
                max(0, left * width - 2 * slack),
                max(0, top * height - slack),
                min(width, right * width + 2 * slack),
                min(height, bottom * height + slack),
            )
            read = " ".join(line.text for line in ocr.read_page(picture.crop(patch)).lines)
            if is_repeat(block.text, read, step, media.page_count):
                return replace(block, is_running=True)
    return block
