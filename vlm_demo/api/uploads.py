"""A message's parts as text and files. A file's bytes are only read when it is wanted."""

import binascii
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vlm_demo.api.replies import ApiError
from vlm_demo.api.shapes import FilePart, ImagePart, Message, Part, TextPart
from vlm_demo.api.web import WebFetcher
from vlm_demo.core.options import DETAILS, ChatOptions, Detail
from vlm_demo.core.settings import Settings
from vlm_demo.media.file import check_file_size
from vlm_demo.prompt.verbatim import Said
from vlm_demo.tasks.streams import Action
from vlm_demo.tasks.workspace import Upload

_DATA_URL = re.compile(r"data:[^,]{0,500};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_DETAILS: dict[str, Detail | None] = {"auto": None, "original": "high", **{d: d for d in DETAILS}}
_PIECE = 1 << 20
_SPACE = b" \t\r\n"


class Uploads:
    def __init__(self, settings: Settings, action: Action) -> None:
        self._settings = settings
        self._web = WebFetcher(settings.limits, action)
        self._counts: Counter[str] = Counter()
        self.details: list[Detail | None] = []  # one for each file
        self.auto_pages = False  # whether a file part has left its pages to us

    def messages(self, messages: Sequence[Message]) -> list[Said[Upload]]:
        said = []
        for number, message in enumerate(messages):
            where = f"messages[{number}].content"
            parts = tuple(self._part(p, f"{where}[{n}]") for n, p in enumerate(message.content))
            said.append(Said("system" if message.role == "developer" else message.role, parts))
        return said

    def question(
        self, messages: Sequence[Message], options: ChatOptions
    ) -> tuple[Said[Upload], ChatOptions]:
        """For a route that takes no conversation. Any system message goes into the options."""
        *system, asked = self.messages(messages)
        if asked.role != "user" or system[1:] or any(m.role != "system" or m.files for m in system):
            needed = "one user message, after at most one system message of text"
            raise ApiError(f"messages must hold {needed}.", "messages")
        return asked, replace(options, system="\n".join(system[0].texts)) if system else options

    def with_detail(self, options: ChatOptions, usual: Detail) -> ChatOptions:
        """A request has one level, so that no picture gets less than was asked for it."""
        default = options.detail or usual
        levels = (detail or default for detail in self.details)
        return replace(options, detail=max(levels, key=DETAILS.index, default=default))

    def encoded(self, name: str, text: str, where: str) -> Upload:
        """Base64, bare or as a data URL."""
        header = _DATA_URL.match(text)
        if not header and text[:5].lower() == "data:":
            raise ApiError(f"{where} must be in base64, as in data:image/png;base64,….", where)
        start = header.end() if header else 0
        filler = occurrences(text, "\n") + occurrences(text, "\r") + text[-4:].count("=")
        check_file_size(name, max(0, len(text) - start - filler) * 3 // 4, self._settings.limits)
        return Upload(name, partial(_decode, text, start, where))

    def _part(self, part: Part, where: str) -> str | Upload:
        if isinstance(part, TextPart):
            return part.text
        if isinstance(part, ImagePart):
            self.details.append(_DETAILS[part.image_url.detail])
            return self._by_url(self._name("Picture"), part.image_url.url, f"{where}.image_url.url")
        self.details.append(None)
        if not isinstance(part, FilePart):
            return self._by_url(self._name("Video"), part.video_url.url, f"{where}.video_url.url")
        file, where = part.file, f"{where}.file.file_data"
        if file.file_data is None:
            raise ApiError(f"{where} is required.", where, code="missing_required_parameter")
        name = " ".join((file.filename or "").split()) or self._name("File")
        upload = self.encoded(name, file.file_data, where)
        is_auto = (file.pages or "").strip().lower() == "auto"
        self.auto_pages |= is_auto
        return replace(upload, pages=None if is_auto else file.pages, password=file.password)

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind} {self._counts[kind]}"

    def _by_url(self, name: str, url: str, where: str) -> Upload:
        if url[:5].lower() == "data:":
            return self.encoded(name, url, where)
        if not _WEB_URL.match(url):
            form = "a data URL, as in data:image/png;base64,…"
            raise ApiError(f"{where} must be {form}. Paths on the server are never read.", where)
        if not self._settings.web_urls:
            message = f"{where} is a web URL, and those are off on this server; send a data URL."
            raise ApiError(message, where)
        return Upload(name, partial(self._web.read, name, url))


def occurrences(text: Any, mark: str | bytes) -> int:
    """In pieces, so that other threads run between them. Finding is far quicker than counting."""
    spans = ((at, at + _PIECE) for at in range(0, len(text), _PIECE))
    return sum(text.count(mark, *span) for span in spans if text.find(mark, *span) >= 0)


def _decode(text: str, start: int, where: str) -> Iterator[bytes]:
    """Line breaks and missing padding are forgiven; any other stray character is not."""
    rest = b""
    try:
        for at in range(start, len(text), _PIECE):
            chunk = rest + text[at : at + _PIECE].encode("ascii").translate(None, _SPACE)
            whole = len(chunk) - len(chunk) % 4
            rest = chunk[whole:]
            yield binascii.a2b_base64(chunk[:whole], strict_mode=True)
        yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
    except ValueError:
        raise ApiError(f"{where} is not valid base64.", where) from None
