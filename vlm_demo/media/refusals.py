"""The sentences that refuse a damaged or over-limit file."""

from collections.abc import Iterator
from contextlib import contextmanager

from vlm_demo.core.errors import InputError
from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import cause_of


def check_file_size(name: str, size: int, limits: Limits) -> None:
    if size == 0:
        raise InputError(f"{name} is empty (0 bytes); save or download it again.")
    if size > limits.file_bytes:
        raise InputError(
            f"{name} is {size / 1e6:,.6g} MB, over the limit of {limits.file_mb:,g} MB a file; "
            "compress or split it."
        )


def check_pixels(name: str, size: tuple[int, int], limits: Limits) -> None:
    if size[0] * size[1] > limits.megapixels * 1e6:
        raise too_many_pixels(name, limits, f"{size[0]}×{size[1]} pixels")


def too_many_pixels(name: str, limits: Limits, extent: str = "too large") -> InputError:
    return InputError(
        f"{name} is {extent}, over the limit of {limits.megapixels:,g} megapixels a picture; "
        "scale it down."
    )


def check_page_count(name: str, page_count: int, limits: Limits) -> None:
    if page_count > limits.pdf_pages:
        raise InputError(f"{name} is over the limit of {limits.pdf_pages:,} pages; split it.")


def check_duration(name: str, duration_s: float, limits: Limits) -> None:
    if duration_s > limits.video_minutes * 60:
        raise InputError(
            f"{name} is over the limit of {limits.video_minutes:,g} minutes a video; trim it."
        )


def page_of(name: str, page: int) -> str:
    return f"Page {page} of {name}"


def damaged(subject: str, cause: str) -> InputError:
    return InputError(f"{subject} is damaged or incomplete ({cause}); try another copy.")


@contextmanager
def decoding(subject: str) -> Iterator[None]:
    """Explain a decoder's failure. On bad bytes, decoders raise nearly every type of exception."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{subject} does not fit in the free memory; scale it down.") from error
    except Exception as error:
        raise damaged(subject, cause_of(error)) from error
