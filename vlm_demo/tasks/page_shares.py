"""How many pages each file of a message gets."""

from collections.abc import Sequence

from vlm_demo.core.messages import Attachment

_ON_A_CPU = 4  # where each page takes seconds to read


def page_shares(attachments: Sequence[Attachment], most: int, on_cpu: bool) -> list[int]:
    """For each attachment, how many pages are read if none are picked."""
    counts = [a.page_count for a in attachments if is_open_ended(a)]
    total = min(most, max(_ON_A_CPU, 2 * len(counts))) if on_cpu else most
    shares = iter(share_pages(counts, total))
    return [next(shares) if is_open_ended(a) else a.page_count for a in attachments]


def is_open_ended(attachment: Attachment) -> bool:
    return attachment.pages is None and attachment.page_count > 1


def share_pages(page_counts: Sequence[int], total: int) -> list[int]:
    """Deal `total` pages among files, at least one each; short files leave theirs to the rest."""
    shares = [1] * len(page_counts)
    for depth in range(2, total + 1):
        for index, count in enumerate(page_counts):
            if count >= depth and sum(shares) < total:
                shares[index] += 1
    return shares
