"""The lines of a table of any size."""

from collections.abc import Iterable, Iterator

from vlm_demo.core.errors import InputError

LONGEST_ROW = 16_000_000  # characters; without a bound, one missing bracket would load the file


def lines_of(chunks: Iterable[str], name: str) -> Iterator[str]:
    line = ""
    for chunk in chunks:
        *ends, start = chunk.split("\n")
        for end in ends:
            yield f"{line}{end}\n"
            line = ""
        line += start
        if len(line) >= LONGEST_ROW:
            raise InputError(f"{name} has a line of over {LONGEST_ROW:,} characters.")
    if line := line.removesuffix("\x1a"):  # the end-of-file mark of some Windows tools
        yield line
