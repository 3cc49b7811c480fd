"""One visitor's answers with their pages, and the checks that run after they are shown."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from vlm_demo.backends.families.table import traits_named
from vlm_demo.core.messages import Attachment
from vlm_demo.documents.boxes import Grounded, read_shapes
from vlm_demo.documents.evidence import claimed_numbers
from vlm_demo.tasks.conversation import Turn
from vlm_demo.tasks.evidence import EvidenceTask, Page, is_document
from vlm_demo.tasks.reply import Reply, Seen, SeenPicture
from vlm_demo.tasks.streams import Action
from vlm_demo.ui.previews import Previews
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
