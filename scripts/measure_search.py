"""Measure page search: how often it finds an evidence page, and how long it takes.

FOLDER holds questions.jsonl, whose rows have `pdf` (a path inside FOLDER), `question` and
`evidence_pages` (from 1; empty when the document has no answer).
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import psutil

from vlm_demo.core.settings import load_settings
from vlm_demo.prompt.page_search import FoundPages, PageSearch
from vlm_demo.runtime import Runtime

TOPS = (1, 3, 5)


def finish(steps: Generator[object, None, FoundPages]) -> FoundPages:
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value


def measure_questions(folder: Path, rows: list[dict], data_dir: Path) -> None:
    places, seconds, notes = [], [], set()
    with Runtime(load_settings(data_dir=data_dir)) as runtime:
        for pdf, questions in groupby(rows, key=lambda row: row["pdf"]):
            (attachment,) = runtime.files.attach_all([folder / pdf])
            search = PageSearch(runtime.documents, runtime.files.open(attachment, {}), max(TOPS))
            finish(search.find("warming the index and the reranker"))
            for row in questions:
                started = time.perf_counter()
                choice = finish(search.find(row["question"]))
                seconds.append(time.perf_counter() - started)
                notes.update(choice.notes)
                hits = (i for i, p in enumerate(choice.pages, 1) if p in row["evidence_pages"])
                places.append(next(hits, None))
    for top in TOPS:
        found = sum(place is not None and place <= top for place in places)
        print(f"Evidence in the top {top}: {found} of {len(rows)} ({found / len(rows):.1%})")
    print(f"Warm search: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    for note in sorted(notes):
        print(f"Note: {note}")


def write_long_pdf(folder: Path, rows: list[dict], pages: int, path: Path) -> None:
    """Repeat the document that has the most text."""
    import pymupdf

    documents = [pymupdf.open(folder / pdf) for pdf in {row["pdf"] for row in rows}]
    source = max(documents, key=lambda document: sum(len(page.get_text()) for page in document))
    with pymupdf.open() as long:
        while len(long) < pages:
            long.insert_pdf(source, to_page=min(len(source), pages - len(long)) - 1)
        long.save(path)


def measure_long_pdf(folder: Path, rows: list[dict], pages: int, scratch: Path) -> None:
    """One cold run of the command, with the memory of all its processes."""
    path = scratch / "long.pdf"
    write_long_pdf(folder, rows, pages, path)
    command = [sys.executable, "-m", "vlm_demo", "search", path, "-q", "What were total sales?"]
    environment = {**psutil.Process().environ(), "VLM_DEMO_DATA_DIR": str(scratch / "cold")}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit("The search of the long PDF failed.")
    print(f"{pages:,} pages, cold: {time.perf_counter() - started:.1f} s, {peak / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data-dir", type=Path, help="Keep the indexes here between runs.")
    parser.add_argument("--long-pages", type=int, default=1000, help="0 skips the long PDF.")
    arguments = parser.parse_args()
    lines = (arguments.folder / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["evidence_pages"]]
    rows.sort(key=lambda row: row["pdf"])
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.long_pages:
            measure_long_pdf(arguments.folder, rows, arguments.long_pages, Path(scratch))
        measure_questions(arguments.folder, rows, arguments.data_dir or Path(scratch))


if __name__ == "__main__":
    main()
