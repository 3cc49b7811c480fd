"""Tesseract, for the scripts that RapidOCR lacks. It is a program that may not be installed."""

import io
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from PIL import ImageOps

from vlm_demo.documents.ocr.strips import OcrError, Reading, Strip

# With the languages that help them: Cyrillic has no Latin letters, and Arabic leans to Persian.
_USUAL = {"Cyrillic": "{}+eng", "Hangul": "{}", "Arabic": "ara+{}"}
_PACKAGES = (
    "tesseract-ocr tesseract-ocr-ara tesseract-ocr-script-arab tesseract-ocr-script-cyrl"
    " tesseract-ocr-script-hang"
)
_NOT_NEEDED = re.compile("Latin|Fraktur|Han[ST]|Japanese|.*_vert")
_TIMEOUT_S = 300
_FIELDS = 12  # of a row of its table
_ARABIC_DIGIT = re.compile("[\u0660-\u0669\u06f0-\u06f9]")  # it misreads these, yet is sure
_DOUBTFUL = 0.79
_DIRECTION_MARKS = re.compile("[\u200e\u200f]")


@cache
def _installed() -> list[str]:
    return _run(["--list-langs"]).splitlines()[1:] if shutil.which("tesseract") else []


def scripts() -> tuple[str, ...]:
    """Its installed models of whole scripts, whose names have a capital; the usual ones first."""
    names = (name for name in _installed() if _plain(name)[:1].isupper())
    needed = (name for name in names if not _NOT_NEEDED.fullmatch(_plain(name)))
    return tuple(sorted(needed, key=lambda name: [*_USUAL, _plain(name)].index(_plain(name))))


def remedy() -> str:
    """For writing that could not be read."""
    if not _USUAL.keys() <= set(map(_plain, scripts())):
        return (
            "If it is Cyrillic, Korean or Arabic, install Tesseract's models:"
            f" `apt-get install {_PACKAGES}` or `brew install tesseract-lang`."
        )
    return (
        "It may be handwritten, blurred or in a script that needs its Tesseract model; Greek"
        " needs `apt-get install tesseract-ocr-script-grek`."
    )


def recognise(strips: Sequence[Strip], script: str) -> list[Reading]:
    """All in one run, as the pages of a TIFF that never reaches the disk."""
    strips = [strip.trimmed() for strip in strips]  # it reads stray marks into a margin
    first, *rest = (ImageOps.autocontrast(strip.image.convert("L")) for strip in strips)
    tiff = io.BytesIO()
    first.save(tiff, "TIFF", save_all=True, append_images=rest)
    usual = _USUAL.get(_plain(script), "{}").format(script).split("+")
    models = "+".join(name for name in usual if name in _installed())
    # Mode 7 would look for the line again, and finds none in some Arabic.
    one_line = ["--psm", "13", "-c", "preserve_interword_spaces=1"]
    output = _run(["stdin", "stdout", "-l", models, *one_line, "tsv", "txt"], tiff.getvalue())
    words: dict[int, list[list[str]]] = defaultdict(list)
    texts: dict[int, str] = defaultdict(str)
    page = 0
    for row in _DIRECTION_MARKS.sub("", output).splitlines():
        fields = row.split("\t")
        if len(fields) != _FIELDS:
            texts[page] += row
        elif fields[1].isdecimal():
            page = int(fields[1])
            words[page] += [fields] if fields[-1].strip() else []
    # The table splits Korean words into syllables, and the text misplaces right-to-left spaces.
    is_korean = _plain(script) == "Hangul"
    return [
        _reading(strip, script, words[page], texts[page] if is_korean else "")
        for page, strip in enumerate(strips, 1)
    ]


def _reading(strip: Strip, script: str, rows: list[list[str]], text: str) -> Reading:
    pieces, score, length = [], 0.0, strip.image.width
    for *_, left, _, width, _, confidence, word in rows:
        pieces.append((word.strip(), int(left) / length, (int(left) + int(width)) / length))
        score += len(word) * float(confidence) / 100
    words = text.split() or [word for word, _, _ in pieces]
    mean = score / max(1, sum(len(row[-1]) for row in rows))
    if _ARABIC_DIGIT.search("".join(words)):
        mean = min(mean, _DOUBTFUL)
    return Reading(strip, " ".join(words), mean, tuple(pieces), script)


def _plain(name: str) -> str:
    return re.split(r"[/\\]", name)[-1]


def _run(arguments: list[str], given: bytes = b"") -> str:
    try:
        return subprocess.run(
            ["tesseract", *arguments],
            input=given,
            capture_output=True,
            check=True,
            timeout=_TIMEOUT_S,
            env={**os.environ, "OMP_THREAD_LIMIT": "1"},  # its threads only wait for each other
        ).stdout.decode()
    except (OSError, subprocess.SubprocessError) as error:
        raise OcrError(f"Tesseract failed ({type(error).__name__}); reinstall it.") from error
