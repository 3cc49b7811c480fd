"""One visitor's uploads on the Batch tab, and the run or dataset that is on view."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import LRUCache

from vlm_demo.core.errors import InputError, PasswordError, VlmDemoError
from vlm_demo.core.messages import Attachment
from vlm_demo.media.file import check_file_size
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.datasets import Dataset, and_more, file_digest
from vlm_demo.tasks.batch.finding import MOST_ROWS, is_archive, is_table, open_dataset, unnamed
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.batch.scores import DEFAULT_METRIC
from vlm_demo.tasks.stored.datasets import DATASET, Contents, StoredDataset, id_for
from vlm_demo.tasks.stored.marks import MARKS_TABLE
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.ui.job_tab import JobSession
from vlm_demo.ui.widgets.controls import Click
from vlm_demo.ui.widgets.tray import FileCard

_FILES_ON_VIEW = 32
_REWORDED = (
    "Your labels for the question before stay under Saved work. To try another wording against"
    " them, keep that question and add an Instruction."
)


@dataclass
class Upload(FileCard):
    digest: str = ""
    kept: Path | None = None  # where it lies, if it came with saved work

    @property
    def path(self) -> Path:
        return self.kept or self.upload


class BatchSession(JobSession[StoredRun]):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.uploads: dict[str, Upload] = {}  # by name
        self.dataset: StoredDataset | None = None
        self.metric = DEFAULT_METRIC
        self._with_table: set[str] = set()  # the ids of the cards with which a table first ran
        self._offered: set[str] = set()  # and of those that the run on view has been offered
        self._viewed: LRUCache[str, Attachment] = LRUCache(_FILES_ON_VIEW)

    @property
    def entry_id(self) -> str:
        return super().entry_id or (self.dataset.id if self.dataset else "")

    @property
    def resume_label(self) -> str:
        if (run := self.job) is None:
            return ""
        if run.pace.done < run.total:
            return "Continue"
        if run.rows_left:
            return "Retry failed rows"
        has_more = self._added(run) and (run.options.fields or not run.has_table)
        return "Run the added files" if has_more else ""

    def uses(self, entry_id: str) -> bool:
        return super().uses(entry_id) or bool(self.dataset and self.dataset.id == entry_id)

    def digests(self) -> set[str]:
        return {file.digest for file in list(self._viewed.values())}

    def uploads_in_use(self) -> set[Path]:
        return {card.path for card in list(self.uploads.values())}

    def add(self, uploads: Sequence[str], example: bool = False) -> None:
        self.uploads = {name: card for name, card in self.uploads.items() if not card.example}
        failed, problems = self.job.failed_files() if self.job else set(), []
        for upload in uploads:
            try:
                self._keep(Upload(Path(upload), example=example), failed)
            except VlmDemoError as error:
                problems.append(str(error))
        if problems:
            raise InputError(" ".join(list(dict.fromkeys(problems))[:5]))

    def _keep(self, card: Upload, failed: set[str]) -> None:
        """A table, or a file that could not be read, may be replaced."""
        name, held, store = card.name, self.uploads.get(card.name), self.runtime.files.store
        if size := card.size_in_browser():
            check_file_size(name, size, self.runtime.settings.limits)
        card.digest = file_digest(card.upload, name)
        if held and held.digest == card.digest and held.path.exists():
            return
        if held and held.path.exists() and not (is_table(name) or held.problem or name in failed):
            raise InputError(f"Another {name} is already here; remove or rename one.")
        if not held and len(self.uploads) >= MOST_ROWS:
            raise InputError(f"The page takes at most {MOST_ROWS:,} files.")
        if card.example:  # saved work links to its files, and the operator may edit this one
            card.kept = store.path(store.add(card.upload, name), name)
        if name.lower().endswith(".pdf"):  # now, in case it needs a password
            self._unlock(card, self.passwords.get(card.digest))
        self.uploads = self.uploads | {name: card}

    def _unlock(self, card: Upload, password: str | None) -> None:
        try:
            self.runtime.files.apart().attach_unread(card.path, card.name, password)
        except VlmDemoError as error:
            card.locked, card.problem = isinstance(error, PasswordError), str(error)
            return
        card.locked, card.problem = False, ""
        if password:
            self.passwords[card.digest] = password

    def add_example(self, file: Path) -> None:
        """An example's table brings along the files that it names."""
        paths = [file]
        if is_table(file.name) and not is_archive(file.name):
            dataset = open_dataset(str(file), None, "")
            paths += [dataset.locate(name) for row in dataset.rows() for name in row.files]
        self.add([str(path) for path in paths if path.is_file()], example=True)

    def act(self, click: Click) -> None:
        """A password is tried on every locked one."""
        cards = list(self.uploads.values())
        if click.name == "remove":
            self.uploads = {card.name: card for card in cards if card.id != click.id}
        elif click.name == "unlock":
            for card in (card for card in cards if card.locked):
                problem = card.problem
                self._unlock(card, click.value)
                if card.locked and card.id != click.id:
                    card.problem = problem

    def start(self, question: str, options: BatchOptions) -> None:
        self.runtime.chat.check(question + options.instruction or "-", options.chat)
        self._catch_up()
        cards, asked, notes = self.uploads, question or ("" if options.fields else None), []
        contents, paths = self._gathered(Contents({}, asked, options.fields), cards)
        rows = contents.open(paths.__getitem__, self.runtime.settings.limits)
        # A table may have come inside a zip.
        table = cards.get(rows.name) or cards[min(contents.tables)] if rows.sources else None
        if table:
            others = unnamed(rows, (name for name in cards if not is_table(name)))
            loose = {name: cards[name] for name in (*others, *filter(is_archive, cards))}
            later = {name: card for name, card in loose.items() if card.id not in self._with_table}
            if later and asked is not None and table.id in self._with_table and not rows.files:
                notes.append(f"Only the files added after {rows.name} was run are read.")
                contents, paths = self._gathered(Contents({}, asked, options.fields), later)
            elif others:
                named = and_more(others[0], len(others)).replace(" and ", " or ")
                notes.append(f"No row names {named}. Remove the table to ask about them.")
        dataset = StoredDataset(self.shelf, self.owner, self._dataset_id(contents, rows), contents)
        if (held := self.dataset) and not (table or options.fields or held.fields):
            notes += [_REWORDED] * bool(held.question != question and held.labels())
        self._show(StoredRun.begin(self.shelf, dataset, paths, options, self.passwords, notes))
        if table and table.id not in self._with_table:
            self._with_table = set(self._offered)

    def _dataset_id(self, contents: Contents, rows: Dataset) -> str:
        """That of the one on view, unless its labels might not fit."""
        displaced = {f"{archive}/{name}" for archive in contents.tables for name in contents.files}
        if (held := self.dataset) and displaced.isdisjoint(rows.files):
            own, runs = held.contents, [run.dataset.contents for run in self.runs()]
            clashes = any(map(contents.clashes, [held.stored() or own, *runs]))
            is_alike = own.shape == contents.shape and own.files.keys() & contents.files.keys()
            if is_alike and not clashes:
                return held.id
        return id_for(self.owner, sorted(contents.files.items()), contents.shape)

    def _gathered(
        self, before: Contents, cards: Mapping[str, Upload]
    ) -> tuple[Contents, dict[str, Path]]:
        """With these files added, and where each file lies."""
        files = {**before.files, **{name: card.digest for name, card in cards.items()}}
        paths = {digest: self.shelf.history.path(digest) for digest in files.values()}
        paths |= {card.digest: card.path for card in cards.values()}
        locked = {c.digest for c in cards.values() if c.locked or c.digest in self.passwords}
        return replace(before, files=files, locked=before.locked | locked), paths

    def _added(self, run: StoredRun) -> dict[str, Upload]:
        """Since it began: new documents, and others in place of those that failed."""
        new = {name: card for name, card in self.uploads.items() if card.id not in self._offered}
        held = run.names - run.failed_files() if new else set()
        return {n: c for n, c in new.items() if n not in held and is_archive(n) == is_table(n)}

    def take_up(self) -> None:
        if run := self.job:
            run.take_up(*self._gathered(run.dataset.contents, self._added(run)), self.passwords)
            self._offered = {card.id for card in self.uploads.values()}

    def open(self, entry_id: str) -> None:
        """A run or a dataset."""
        entry, run = self.shelf.history.find(self.owner, entry_id), None
        if entry and entry.kind == DATASET:
            dataset = StoredDataset.open(self.shelf, self.owner, entry_id)
        else:
            run = self.shelf.job(StoredRun, self.owner, entry_id)
            dataset = run.dataset
        self.clear()
        self.uploads, self.dataset = self._cards(dataset.contents), dataset
        self._with_table = {card.id for card in self.uploads.values()}
        if run:
            self._show(run)

    def _cards(self, contents: Contents) -> dict[str, Upload]:
        cards = {}
        for name, digest in contents.files.items():
            card = cards[name] = Upload(Path(name), digest=digest)
            card.kept = self.shelf.history.path(digest)
            if digest in contents.locked and digest not in self.passwords:
                card.locked, card.problem = True, f"{name} is locked; give its password."
        return cards

    def _catch_up(self) -> None:
        """With the answers that have been marked since their dataset was opened."""
        card = self.uploads.get(MARKS_TABLE)
        stored = card and card.kept and self.dataset and self.dataset.stored()
        if stored and self.dataset:
            own = {name: card for name, card in self.uploads.items() if not card.kept}
            self.uploads = self._cards(stored) | own
            self.dataset = StoredDataset(self.shelf, self.owner, self.dataset.id, stored)

    def _show(self, run: StoredRun) -> None:
        self.job, self.dataset, self.view = run, run.dataset, None
        self._offered = {card.id for card in self.uploads.values()}
        self._viewed.clear()

    def runs(self) -> list[StoredRun]:
        """Of the dataset on view, the newest first."""
        runs = []
        for entry in (
            self.shelf.history.entries(self.owner, self.dataset.id) if self.dataset else ()
        ):
            with suppress(VlmDemoError):
                runs.append(self.shelf.job(StoredRun, self.owner, entry.id))
        return runs

    def attachment(self, name: str) -> Attachment | None:
        """Of a name in a row's `files`. None while it cannot be opened."""
        if self.job and name not in self._viewed:
            with suppress(VlmDemoError):
                path = self.job.locate(name)
                password = self.passwords.get(path.name)
                self._viewed[name] = self.runtime.files.attach_unread(path, name, password)
        return self._viewed.get(name)

    def clear(self) -> None:
        super().clear()
        self.uploads, self.dataset = {}, None
        self._viewed.clear()
