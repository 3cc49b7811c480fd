"""Scores `vlm-demo transcribe` on olmOCR-bench assertions with olmOCR's own scorer.

The data folder holds tests.jsonl and pdfs/. The scorer cannot share an environment with
vlm-demo, so it runs in one of its own:

    python -m venv scorer && scorer/bin/pip install 'olmocr[bench]==0.4.27' numpy
    python scripts/measure_transcription.py DATA --scorer scorer/bin/python
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partialmethod
from pathlib import Path


def transcribe(data: Path, wanted: list[tuple[str, int]], method: str, model: str | None) -> dict:
    from vlm_demo.core.settings import load_settings
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.streams import Action
    from vlm_demo.tasks.transcribe.result import TranscribeOptions

    texts = {}
    with Runtime(load_settings()) as runtime:
        for name, page in wanted:
            began = time.perf_counter()
            attachment = replace(runtime.files.attach(data / "pdfs" / name, name), pages=(page,))
            options = TranscribeOptions(method, model)
            *_, result = runtime.transcriber.pages(attachment, options, {}, Action())
            texts[name, page] = result.markdown
            took = time.perf_counter() - began
            print(f"{took:5.1f} s  {result.method}  {name}, page {page}", file=sys.stderr)
    return texts


def score(cases: Path) -> None:
    """Runs in the scorer's environment, and replaces the cases by their verdicts."""
    from olmocr.bench.tests import load_single_test
    from playwright.sync_api import BrowserType

    # It typesets formulas in Chromium, and has no setting for which.
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    BrowserType.launch = partialmethod(BrowserType.launch, executable_path=chromium)
    pairs = json.loads(cases.read_text())
    cases.write_text(json.dumps([bool(load_single_test(row).run(text)[0]) for row, text in pairs]))


def measure(data: Path, scorer: str, method: str, model: str | None) -> None:
    lines = (data / "tests.jsonl").read_text(encoding="utf-8").splitlines()
    rows = list(map(json.loads, filter(str.strip, lines)))
    wanted = list(dict.fromkeys((row["pdf"], row["page"]) for row in rows))
    began = time.perf_counter()
    texts = transcribe(data, wanted, method, model)
    seconds = (time.perf_counter() - began) / len(wanted)
    with tempfile.TemporaryDirectory() as folder:
        cases = Path(folder) / "cases.json"
        cases.write_text(json.dumps([(row, texts[row["pdf"], row["page"]]) for row in rows]))
        subprocess.run([scorer, __file__, str(cases), "--score"], check=True, stdout=sys.stderr)
        verdicts = json.loads(cases.read_text())
    passed = Counter(row["type"] for row, verdict in zip(rows, verdicts, strict=True) if verdict)
    for row, verdict in zip(rows, verdicts, strict=True):
        if not verdict:
            print(f"failed: {row['id']} ({row['type']})")
    for kind, count in Counter(row["type"] for row in rows).items():
        print(f"{kind}: {passed[kind]} of {count}")
    others = sum(row["type"] != "math" for row in rows)
    print(f"{passed.total() - passed['math']} of {others} non-maths assertions pass")
    print(f"{seconds:.1f} s a page over {len(wanted)} pages, start-up included")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--scorer", default=sys.executable, help="a Python that has olmocr")
    parser.add_argument("--method", default="auto", choices=["auto", "model", "docling", "layout"])
    parser.add_argument("--model")
    parser.add_argument("--score", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.score:
        score(arguments.data)
    elif subprocess.run([arguments.scorer, "-c", "import olmocr.bench.tests"]).returncode:
        parser.error("the scorer is not installed for that Python; see --help")
    else:
        measure(arguments.data, arguments.scorer, arguments.method, arguments.model)


if __name__ == "__main__":
    main()
