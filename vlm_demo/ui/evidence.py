"""The pages behind an answer, the numbers that are not on them, and its boxes."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_demo.backends.families import traits_named
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.boxes import Grounded, Shape, on_picture, read_shapes
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.evidence import EvidenceTask, Page, is_document, picture_meant
from vlm_demo.tasks.reply import Reply, Seen, SeenPicture
from vlm_demo.tasks.reports import Annotations
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.previews import Previews
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.sheets import placed, sheet_html
from vlm_demo.ui.widgets.tray import Tray

_NOT_FOUND = "not found in the text"
_COLOURS = 6  # as many as documents.css has
_NOT_TEXT = re.compile(r'(<span class="formula">[^<]*|<[^>]*>|&#?\w+;)')


@dataclass
class Evidence:
    """Worked out from one reply that has ended, and so never out of date."""

    seen: Seen
    question: str
    answer: Grounded
    pages: list[Page]
    urls: list[str | None]  # of each picture seen, if the answer has boxes to draw on it
    not_found: list[str] | None  # None until checked
    undrawn: bool  # whether it has boxes in coordinates that are not known

    @property
    def documents(self) -> list[Attachment]:
        return list(dict.fromkeys(file for file, _ in self.pages if is_document(file)))

    def pages_of(self, document: Attachment) -> list[int]:
        return [page for file, page in self.pages if file == document]

    def name_of(self, document: Attachment) -> str:
        """By which the viewer is asked for it."""
        return f"{self.seen.id}.{self.documents.index(document)}"

    def label(self, document: Attachment, page: int) -> str:
        """With the number printed on the page, where that is known to differ."""
        same = (p for p in self.seen.pictures if (p.digest, p.page) == (document.digest, page))
        printed = next((picture.printed for picture in same), "")
        return f"{page} (printed {printed})" if printed else str(page)

    def button(
        self, document: Attachment, page: int, label: str, extra: str, kind: str = "page-link"
    ) -> str:
        return (
            f'<button type="button" class="action {kind}" data-view="{self.name_of(document)}"'
            f' data-page="{page}" {extra}>{plain(label)}</button>'
        )

    def html(self) -> str:
        html = _boxes(self) if self.answer.shapes else ""
        if self.undrawn:
            html += (
                f'<p class="hint">Boxes are not drawn for {plain(self.seen.family)}, whose'
                " coordinates are not known; Qwen-VL models' are.</p>"
            )
        if self.not_found is None:
            html += f'<p class="hint checking" data-check="{self.seen.id}">Checking the numbers</p>'
        elif numbers := ", ".join(f"<b>{plain(number)}</b>" for number in self.not_found):
            html += f'<p class="verdict">{numbers}: {_NOT_FOUND} of the pages used.</p>'
        for document in self.documents:
            html += (
                f'<div class="pages-used"><span class="hint">{plain(self._used(document))}</span>'
            )
            for page in self.pages_of(document):
                opens = f'aria-label="Open page {page} of {plain(document.name)}"'
                label = self.label(document, page)
                html += self.button(document, page, label, f'{opens} aria-haspopup="dialog"')
            html += "</div>"
        return html

    def annotations(self) -> Annotations:
        """The same, for a download."""
        remarks = tuple(
            f"{self._used(file)}: {', '.join(self.label(file, n) for n in self.pages_of(file))}"
            for file in self.documents
        )
        if not (numbers := self.not_found):
            return Annotations(remarks)
        verdict = f"{', '.join(numbers)}: {_NOT_FOUND} of the pages used."
        return Annotations((verdict, *remarks), {"not_found": numbers})

    def _used(self, document: Attachment) -> str:
        return f"Page{'s' * (len(self.pages_of(document)) > 1)} used from {document.name}"


class EvidenceBook:
    """One visitor's, with the checks that run after an answer is shown."""

    def __init__(self, task: EvidenceTask, tray: Tray, previews: Previews) -> None:
        self.task = task
        self._tray = tray
        self._previews = previews
        self._by_id: dict[str, Evidence] = {}
        self._action = Action()
        self._checking = threading.Lock()  # so that two answers never OCR the same page

    def get(self, seen_id: str) -> Evidence | None:
        return self._by_id.get(seen_id)

    def of(self, turn: Turn, reply: Reply) -> Evidence | None:
        """Cheap enough for every redraw: nothing is read until `check`."""
        if not ((seen := reply.seen) and reply.finished and reply.text):
            return None
        return self.get(seen.id) or self._by_id.setdefault(seen.id, self._gather(turn, reply, seen))

    def annotations(self, turn: Turn, reply: Reply) -> Annotations:
        evidence = self.of(turn, reply)
        return evidence.annotations() if evidence else Annotations()

    def _gather(self, turn: Turn, reply: Reply, seen: Seen) -> Evidence:
        answer, drawable = read_shapes(reply.text), traits_named(seen.family).gives_boxes
        undrawn = bool(answer.shapes and seen.pictures and not drawable)
        if not (drawable and seen.pictures):
            answer = Grounded(reply.text, (), reply.text)
        files = {file.attachment.digest: file.attachment for file in turn.files}
        used = dict.fromkeys((picture.digest, picture.page) for picture in seen.pictures)
        pages = [(files[digest], page) for digest, page in used if digest in files]
        urls = [self._url(seen, p, files.get(p.digest)) for p in seen.pictures if answer.shapes]
        evidence = Evidence(seen, turn.text, answer, pages, urls, [], undrawn)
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
        """Go on checking these answers' numbers. Returns whether any has a result by now."""
        asked = [self.get(seen_id) for seen_id in ids]
        waiting = [each for each in asked if each and each.not_found is None]
        if waiting and self._checking.acquire(blocking=False):
            work = waiting, self._action
            thread = threading.Thread(None, self._check, "vlm-demo-evidence", work, daemon=True)
            thread.start()
            thread.join(wait_s)
        return any(each is None or each.not_found is not None for each in asked)

    def _check(self, waiting: Sequence[Evidence], action: Action) -> None:
        try:
            for each in waiting:
                each.not_found = self.task.not_found(each.answer.prose, each.pages, action)
        except Exception:
            each.not_found = []  # or the page would ask for ever
            raise
        finally:
            self._checking.release()

    def pause(self) -> None:
        """The next `check` takes up what is left."""
        earlier, self._action = self._action, Action()
        earlier.cancel()

    def clear(self) -> None:
        self.pause()
        self._by_id = {}


def mark_not_found(html: str, numbers: Sequence[str]) -> str:
    """Underline these numbers in an answer that has been rendered."""

    def mark(text: str) -> str:
        for number in reversed(claimed_numbers(text)):
            if number.written in numbers:
                start, end = number.span
                tag = f'<span class="not-found" title="{_NOT_FOUND}">{number.written}</span>'
                text = text[:start] + tag + text[end:]
        return text

    if not numbers:
        return html
    return "".join(part if n % 2 else mark(part) for n, part in enumerate(_NOT_TEXT.split(html)))


def _boxes(evidence: Evidence) -> str:
    """The markup never says which picture it means, so unless the words do, the reader chooses."""
    pictures, urls = evidence.seen.pictures, evidence.urls
    if len(pictures) == 1:
        return _figure(evidence, pictures[0], urls[0]) if urls[0] else _coordinates(evidence)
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
        for n, (picture, url) in enumerate(zip(pictures, urls, strict=True))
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


def _figure(evidence: Evidence, picture: SeenPicture, url: str) -> str:
    scaled, shapes = picture.scaled, evidence.answer.shapes
    extent = traits_named(evidence.seen.family).box_extent
    colours = list(dict.fromkeys(shape.label for shape in shapes))
    drawn = outside = ""
    for number, shape in enumerate(shapes, 1):
        if mark := on_picture(shape, extent, scaled.size, scaled.canvas):
            drawn += _shape(mark, number, colours.index(mark.label) % _COLOURS)
        else:
            outside += f" [{number}]"
    caption = plain(picture.caption + (outside and f" · outside the picture:{outside}"))
    sheet = sheet_html(url, scaled.size[0] / scaled.size[1], picture.caption, drawn)
    return (
        f'<figure class="grounding">{sheet}<figcaption class="hint">{caption}</figcaption></figure>'
    )


def _shape(shape: Shape, number: int, colour: int) -> str:
    kinds = ["point" if shape.is_point else "box", f"colour-{colour}"]
    kinds += ["high"] * (shape.top < 0.08) + ["far"] * (shape.left > 0.6)  # keeps labels inside
    label = plain(f"{number} {shape.label}".strip())
    place = placed((shape.left, shape.top, shape.right, shape.bottom))
    return f'<div class="shape {" ".join(kinds)}" style="{place}"><b>{label}</b></div>'
