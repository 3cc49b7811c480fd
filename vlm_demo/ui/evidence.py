"""What stands under an answer: how far to trust it, where it is printed, and the pages read."""

import re
from collections.abc import Sequence
from functools import cached_property

from vlm_demo.backends.families import traits_named
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.core.verdict import Evidence, Verdict
from vlm_demo.documents.boxes import Grounded, read_shapes
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.history.record import Figure
from vlm_demo.media.crops import marked_crop
from vlm_demo.media.page_ranges import format_pages, page_runs
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.evidence import EvidenceTask, is_document
from vlm_demo.tasks.reply import Reply, Seen
from vlm_demo.tasks.reports import NOT_FOUND, Annotations, doubts, opinions
from vlm_demo.ui.shapes import shapes_html
from vlm_demo.ui.widgets.markdown import plain
from vlm_demo.ui.widgets.sheets import crop_html
from vlm_demo.ui.widgets.tray import Tray

_MOST_LINKS = 12  # in a list of pages
_NOT_TEXT = re.compile(r'(<span class="formula">[^<]*|<[^>]*>|&#?\w+;)')
_RUN = r"(\d{1,6})(?: ?[-–] ?\d{1,6})?"
# Such as (p. 12) and (a.pdf, pp. 3–5, 9; b.pdf, p. 1). A tag matches too, so as to be skipped.
_CITATION = r"<[^>]*>|(?:\(|(?<=\d); )(?:(?P<name>{names}), )?pp?\. ?{run}(?:, ?{run})*(?:\)|(?=;))"


class Sources:
    """Of one reply that has ended. Its verdict may still be on its way."""

    def __init__(self, tray: Tray, turn: Turn, reply: Reply, seen: Seen) -> None:
        self._tray, self._reply, self._seen = tray, reply, seen
        self.id, self.question = seen.id, turn.text
        self._files = {file.attachment.digest: file.attachment for file in turn.files}
        self.documents = [file for file in self._files.values() if file.kind != "video"]
        self._printed = seen.pages
        self._crop: str | None = ""  # None while its file cannot be opened
        self.answer, drawable = read_shapes(reply.text), traits_named(seen.family).gives_boxes
        self._undrawn = bool(self.answer.shapes and seen.pictures and not drawable)
        if not (drawable and seen.pictures):
            self.answer = Grounded(reply.text, (), reply.text)

    @property
    def regions(self) -> list[Evidence]:
        verdict = self._reply.verdict
        return [each for each in verdict.evidence if each.digest in self._files] if verdict else []

    @property
    def awaits_file(self) -> bool:
        return self._crop is None

    def pages_of(self, document: Attachment) -> list[int]:
        return sorted(page for digest, page in self._printed if digest == document.digest)

    def name_of(self, document: Attachment) -> str:
        """By which the viewer is asked for it."""
        return f"{self.id}.{self.documents.index(document)}"

    def label(self, document: Attachment, page: int) -> str:
        """With the number printed on the page, where that is known to differ."""
        printed = self._printed.get((document.digest, page))
        return f"{page} (printed {printed})" if printed else str(page)

    def button(
        self, document: Attachment, page: int, label: str, extra: str, kind: str = "page-link"
    ) -> str:
        return (
            f'<button type="button" class="action {kind}" {self._opens(document, page)} {extra}>'
            f"{plain(label)}</button>"
        )

    def page_links(self, document: Attachment, current: int = 0) -> str:
        """Many pages are listed as ranges, each of which opens at its first."""
        pages = self.pages_of(document)
        runs = page_runs(pages) if len(pages) > _MOST_LINKS else [[page] for page in pages]
        html = ""
        for run in runs[:_MOST_LINKS]:
            label = format_pages(run) if run[1:] else self.label(document, run[0])
            extra = (
                f'name="page-{run[0]}" aria-label="Open page {run[0]} of {plain(document.name)}"'
            )
            extra += ' aria-current="page"' * (current in run)
            html += self.button(document, run[0], label, extra)
        more = sum(map(len, runs[_MOST_LINKS:]))
        return html + f'<span class="hint">and {more:,} more</span>' * bool(more)

    def marked(self, html: str) -> str:
        """The rendered answer, with doubted numbers underlined and cited pages as links."""
        verdict = self._reply.verdict
        names = "|".join(re.escape(plain(file.name)) for file in self.documents)
        html = mark_not_found(html, verdict.not_found if verdict else ())
        return re.sub(_CITATION.format(names=names, run=_RUN), self._cite, html)

    def html(self) -> str:
        html = self._shapes
        if verdict := self._reply.verdict:
            html += f'<div class="support">{_confidence(verdict)}{self._regions_html()}</div>'
        for document in self._read:
            heading = f'<span class="hint">{plain(self._used(document))}</span>'
            html += f'<div class="pages-used">{heading}{self.page_links(document)}</div>'
        return html

    def annotations(self) -> Annotations:
        """What a download needs beyond the reply itself."""
        remarks = []
        for file in self._read:
            pages = self.pages_of(file)
            each = ", ".join(self.label(file, page) for page in pages)
            listed = format_pages(pages) if len(pages) > _MOST_LINKS else each
            remarks.append(f"{self._used(file)}: {listed}")
        return Annotations(tuple(remarks), figures=self._figures)

    @property
    def _read(self) -> list[Attachment]:
        return [file for file in self.documents if is_document(file) and self.pages_of(file)]

    @cached_property
    def _shapes(self) -> str:
        if self.answer.shapes:
            return shapes_html(self._tray, self._seen, self._files, self.question, self.answer)
        return self._undrawn * (
            f'<p class="hint">Boxes are not drawn for {plain(self._seen.family)}, whose'
            " coordinates are not known; Qwen-VL models' are.</p>"
        )

    def _regions_html(self) -> str:
        """The best is shown. The rest are marked on their pages, which the links open."""
        if not (regions := self.regions):
            return ""
        best, file = regions[0], self._files[regions[0].digest]
        if not self._crop:
            self._crop = crop_html(self._tray, file, best.page, best.box, self._place(best))
        links = dict.fromkeys(
            self.button(self._files[each.digest], each.page, self._place(each), "", "region-link")
            for each in regions[:_MOST_LINKS]
        )
        crop = self._crop or '<p class="hint">The region shows once its file can be opened.</p>'
        return (
            f'<figure class="region"><div {self._opens(file, best.page)}>{crop}</div>'
            f'<figcaption><span class="hint">Evidence</span>{"".join(links)}</figcaption></figure>'
        )

    def _figures(self) -> list[Figure]:
        if not self.regions:
            return []
        best = self.regions[0]
        try:
            crop = marked_crop(self._tray.media(self._files[best.digest]), best.page, best.box)
        except VlmDemoError as error:
            return [(f"The evidence is not shown: {error}", None)]
        return [(f"Evidence in {self._place(best)}", crop)]

    def _cite(self, citation: re.Match[str]) -> str:
        name = citation["name"]
        meant = (
            [file for file in self.documents if plain(file.name) == name] if name else self._read
        )
        if citation[0].startswith("<") or len(meant) != 1:
            return citation[0]

        def link(run: re.Match[str]) -> str:
            page = int(run[1])
            is_there = 1 <= page <= meant[0].page_count
            return self.button(meant[0], page, run[0], "", "citation") if is_there else run[0]

        start = citation.end("name") - citation.start() if name else 0
        links = re.sub(rf"(?:pp?\. ?)?{_RUN}", link, citation[0][start:])
        return f'<span class="phrase">{citation[0][:start]}{links}</span>'  # it wraps as one

    def _opens(self, document: Attachment, page: int) -> str:
        return f'data-view="{self.name_of(document)}" data-page="{page}"'

    def _place(self, region: Evidence) -> str:
        file = self._files[region.digest]
        return file.name + f", page {self.label(file, region.page)}" * (file.page_count > 1)

    def _used(self, document: Attachment) -> str:
        return f"Page{'s' * (len(self.pages_of(document)) > 1)} used from {document.name}"


class EvidenceBook:
    """The sources of one visitor's answers, by the ids that the page has for them."""

    def __init__(self, task: EvidenceTask, tray: Tray) -> None:
        self.task = task
        self._tray = tray
        self._by_id: dict[str, Sources] = {}

    @property
    def awaits_file(self) -> bool:
        return any(each.awaits_file for each in [*self._by_id.values()])

    def get(self, seen_id: str) -> Sources | None:
        return self._by_id.get(seen_id)

    def of(self, turn: Turn, reply: Reply) -> Sources | None:
        if not ((seen := reply.seen) and reply.finished and reply.text):
            return None
        if seen.id not in self._by_id:
            self._by_id[seen.id] = Sources(self._tray, turn, reply, seen)
        return self.get(seen.id)

    def annotations(self, turn: Turn, reply: Reply) -> Annotations:
        sources = self.of(turn, reply)
        return sources.annotations() if sources else Annotations()

    def clear(self) -> None:
        self._by_id = {}


def mark_not_found(html: str, numbers: Sequence[str]) -> str:
    """Underline these numbers in an answer that has been rendered."""

    def mark(text: str) -> str:
        for number in reversed(claimed_numbers(text)):
            if number.written in numbers:
                start, end = number.span
                tag = f'<span class="not-found" title="{NOT_FOUND}">{number.written}</span>'
                text = text[:start] + tag + text[end:]
        return text

    if not numbers:
        return html
    return "".join(part if n % 2 else mark(part) for n, part in enumerate(_NOT_TEXT.split(html)))


def _confidence(verdict: Verdict) -> str:
    level = (
        f'<b class="confidence {verdict.confidence}">{verdict.confidence.title()} confidence</b>'
    )
    reasons = f'<p class="reasons">{level} {plain(" ".join(verdict.reasons))}</p>'
    reasons += "".join(f'<p class="verdict">{plain(line)}</p>' for line in doubts(verdict))
    return reasons + "".join(f'<p class="opinion">{plain(line)}</p>' for line in opinions(verdict))
