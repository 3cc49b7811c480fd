"""The pages behind an answer, the numbers that are not on them, and its boxes."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from vlm_demo.backends.families import traits_named
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.boxes import Grounded, Shape, on_picture, read_shapes
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.media.geometry import Box
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.evidence import EvidenceTask, Page, is_document, picture_meant
from vlm_demo.tasks.reply import Annotations, Reply, Seen, SeenPicture
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.tray import Tray


@dataclass
class Evidence:
    """Worked out from one reply that has ended, and so never out of date."""

    seen: Seen
    question: str
    answer: Grounded
    pages: list[Page]
    urls: list[str | None]  # of each picture seen, if the answer has boxes to draw on it
    not_found: list[str] | None  # None until checked
    check: threading.Thread | None = field(default=None, repr=False)

    @property
    def documents(self) -> list[Attachment]:
        return list(dict.fromkeys(file for file, _ in self.pages if is_document(file)))

    def pages_of(self, document: Attachment) -> list[int]:
        return [page for file, page in self.pages if file == document]

    def label(self, document: Attachment, page: int) -> str:
        """With the number printed on the page, where that is known to differ."""
        same = (p for p in self.seen.pictures if (p.digest, p.page) == (document.digest, page))
        printed = next((picture.printed for picture in same), "")
        return f"{page} (printed {printed})" if printed else str(page)


class EvidenceBook:
    def __init__(self, task: EvidenceTask, tray: Tray, previews: Previews) -> None:
        self.task = task
        self._tray = tray
        self._previews = previews
        self._by_id: dict[str, Evidence] = {}
        self._action = Action()
        self._one_at_a_time = threading.Lock()  # so that two answers never OCR the same page

    def get(self, seen_id: str) -> Evidence | None:
        return self._by_id.get(seen_id)

    def of(self, turn: Turn, reply: Reply) -> Evidence | None:
        """Cheap enough for every redraw: nothing is read until `check`."""
        if not ((seen := reply.seen) and reply.finished and reply.text):
            return None
        if seen.id not in self._by_id:
            self._by_id.setdefault(seen.id, self._gather(turn, reply, seen))
        return self._by_id[seen.id]

    def _gather(self, turn: Turn, reply: Reply, seen: Seen) -> Evidence:
        text = reply.text
        points = traits_named(seen.family).gives_boxes and seen.pictures
        answer = read_shapes(text) if points else Grounded(text, (), text)
        files = {file.attachment.digest: file.attachment for file in turn.files}
        used = dict.fromkeys((picture.digest, picture.page) for picture in seen.pictures)
        pages = [(files[digest], page) for digest, page in used if digest in files]
        urls = [self._url(seen, p, files.get(p.digest)) for p in seen.pictures if answer.shapes]
        evidence = Evidence(seen, turn.text, answer, pages, urls, [])
        whole = reply.answered and len(pages) == len(used)
        if whole and evidence.documents and claimed_numbers(answer.prose):
            evidence.not_found = None
        return evidence

    def _url(self, seen: Seen, picture: SeenPicture, file: Attachment | None) -> str | None:
        """A saved answer comes back without the pictures that its boxes lie on."""
        url = self._previews.scaled_url(seen, picture, padded=False)
        if url or file is None or file.kind == "video":
            return url
        page = self._tray.large_page(file, picture.page)
        return page[0] if page else None

    def check(self, ids: Sequence[str], wait_s: float) -> bool:
        """Start checking these answers' numbers. Returns whether any has a result by now."""
        asked = [self.get(seen_id) for seen_id in ids]
        waiting = [each for each in asked if each and each.not_found is None]
        for evidence in waiting:
            if not (evidence.check and evidence.check.is_alive()):
                evidence.check = threading.Thread(
                    target=self._check,
                    args=(evidence, self._action),
                    name="vlm-demo-evidence",
                    daemon=True,
                )
                evidence.check.start()
        for evidence in waiting:
            if evidence.check:
                evidence.check.join(wait_s / len(waiting))
        return any(each is None or each.not_found is not None for each in asked)

    def _check(self, evidence: Evidence, action: Action) -> None:
        result: list[str] | None = []
        with self._one_at_a_time:
            try:
                result = self.task.not_found(evidence.answer.prose, evidence.pages, action)
            finally:
                evidence.not_found = result

    def pause(self) -> None:
        """The next `check` takes up what is left."""
        earlier, self._action = self._action, Action()
        earlier.cancel()

    def clear(self) -> None:
        self.pause()
        self._by_id = {}


NOT_FOUND = "not found in the text"

_COLOURS = 6  # as many as documents.css has
_NOT_TEXT = re.compile(r'(<span class="formula">[^<]*|<[^>]*>|&#?\w+;)')


def evidence_html(evidence: Evidence) -> str:
    return _boxes(evidence) + _verdict(evidence) + _pages(evidence)


def findings(evidence: Evidence | None) -> Annotations:
    """The same evidence, for a download."""
    if evidence is None:
        return Annotations()
    remarks = []
    for document in evidence.documents:
        pages = [evidence.label(document, page) for page in evidence.pages_of(document)]
        remarks.append(f"{_pages_heading(document, len(pages))}: {', '.join(pages)}")
    if not (numbers := evidence.not_found):
        return Annotations(tuple(remarks))
    verdict = f"{', '.join(numbers)}: {NOT_FOUND} of the pages used."
    return Annotations((verdict, *remarks), {"not_found": numbers})


def mark_not_found(html: str, numbers: Sequence[str]) -> str:
    """Underline these numbers in an answer that has been rendered."""

    def mark(text: str) -> str:
        for number in reversed(claimed_numbers(text)):
            if number.written in numbers:
                start, end = number.span
                tag = f'<span class="not-found" title="{NOT_FOUND}">{number.written}</span>'
                text = text[:start] + tag + text[end:]
        return text

    pieces = _NOT_TEXT.split(html) if numbers else [html]
    return "".join(mark(p) if numbers and i % 2 == 0 else p for i, p in enumerate(pieces))


def page_button(
    evidence: Evidence, file: int, page: int, label: str, extra: str = "", kind: str = "page-link"
) -> str:
    return (
        f'<button type="button" class="action {kind}" data-view="{evidence.seen.id}.{file}"'
        f' data-page="{page}"{extra}>{label}</button>'
    )


def placed(box: Box) -> str:
    left, top, right, bottom = box
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


def _pages(evidence: Evidence) -> str:
    rows = []
    for index, document in enumerate(evidence.documents):
        pages = evidence.pages_of(document)
        buttons = "".join(
            page_button(
                evidence,
                index,
                page,
                plain(evidence.label(document, page)),
                f' aria-label="Open page {page} of {plain(document.name)}" aria-haspopup="dialog"',
            )
            for page in pages
        )
        heading = plain(_pages_heading(document, len(pages)))
        rows.append(f'<div class="pages-used"><span class="hint">{heading}</span>{buttons}</div>')
    return "".join(rows)


def _pages_heading(document: Attachment, count: int) -> str:
    return f"Page{'s' * (count > 1)} used from {document.name}"


def _verdict(evidence: Evidence) -> str:
    if evidence.not_found is None:
        return f'<p class="hint checking" data-check="{evidence.seen.id}">Checking the numbers</p>'
    numbers = ", ".join(f"<b>{plain(number)}</b>" for number in evidence.not_found)
    return numbers and f'<p class="verdict">{numbers}: {NOT_FOUND} of the pages used.</p>'


def _boxes(evidence: Evidence) -> str:
    """The markup never says which picture it means, so unless the words do, the reader chooses."""
    pictures = evidence.seen.pictures
    if not evidence.answer.shapes:
        return ""
    if len(pictures) == 1:
        return _figure(evidence, pictures[0], evidence.urls[0]) or _coordinates(evidence)
    names = {file.digest: file.name for file, _ in evidence.pages}
    meant = picture_meant(
        f"{evidence.question} {evidence.answer.prose}",
        [(names.get(picture.digest, ""), picture.page, picture.printed) for picture in pictures],
    )
    choices = "".join(
        f'<label><input type="radio" name="picture-{evidence.seen.id}" value="{n}"'
        f"{' checked' * (n == meant)}>"
        f'<img src="{url}" alt="" loading="lazy">{plain(picture.caption)}</label>'
        + _figure(evidence, picture, url)
        for n, (picture, url) in enumerate(zip(pictures, evidence.urls, strict=True))
        if url
    )
    ask = "The answer does not say which picture it means. Choose one to draw on."
    legend = f'<legend class="hint">{ask if meant is None else "Drawn on"}</legend>'
    chooser = choices and f'<fieldset class="which-picture">{legend}{choices}</fieldset>'
    return _coordinates(evidence) + chooser


def _coordinates(evidence: Evidence) -> str:
    places = "; ".join(
        f"[{number}] ({shape.left:g}, {shape.top:g})"
        + f" to ({shape.right:g}, {shape.bottom:g})" * (not shape.is_point)
        for number, shape in enumerate(evidence.answer.shapes, 1)
    )
    return f'<p class="hint coordinates">The model\'s coordinates: {places}</p>'


def _figure(evidence: Evidence, picture: SeenPicture, url: str | None) -> str:
    if url is None:
        return ""
    scaled, shapes = picture.scaled, evidence.answer.shapes
    extent = traits_named(evidence.seen.family).box_extent
    marks = [on_picture(s, extent, scaled.size, scaled.canvas) for s in shapes]
    colours = list(dict.fromkeys(shape.label for shape in shapes))
    drawn = "".join(
        _shape(mark, number, colours.index(mark.label) % _COLOURS)
        for number, mark in enumerate(marks, 1)
        if mark
    )
    notes = [picture.caption]
    if outside := [f"[{number}]" for number, mark in enumerate(marks, 1) if not mark]:
        notes.append(f"outside the picture: {' '.join(outside)}")
    width, height = scaled.size
    return (
        f'<figure class="grounding"><div class="sheet" style="--shape:{width / height:.4f}">'
        f'<img src="{url}" alt="{plain(picture.caption)}">{drawn}</div>'
        f'<figcaption class="hint">{plain(" · ".join(notes))}</figcaption></figure>'
    )


def _shape(shape: Shape, number: int, colour: int) -> str:
    kinds = ["point" if shape.is_point else "box", f"colour-{colour}"]
    kinds += ["high"] * (shape.top < 0.08) + ["far"] * (shape.left > 0.6)  # keeps labels inside
    label = plain(f"{number} {shape.label}".strip())
    place = placed((shape.left, shape.top, shape.right, shape.bottom))
    return f'<div class="shape {" ".join(kinds)}" style="{place}"><b>{label}</b></div>'
