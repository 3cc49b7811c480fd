"""Times the first token of a question about a page, and of a follow-up, on the reference engine.

Usage: python scripts/measure_follow_up.py [MODEL]
"""

import sys
import time
from contextlib import closing

from vlm_demo.backends.contract import Backend, Picture, PromptTurn, Request
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.events import Text, Token
from vlm_demo.core.options import Sampling
from vlm_demo.core.settings import load_settings
from vlm_demo.diagnostics.bench.workload import QUESTIONS, draw_page


def ask(backend: Backend, *turns: PromptTurn) -> tuple[str, float, float]:
    """The answer, and the processor's and the clock's seconds to its first token."""
    started = time.process_time(), time.perf_counter()
    text, times = "", []
    for event in backend.stream(Request(turns, backend.spec.default_detail, Sampling(16))):
        if isinstance(event, Token):
            times.append((time.process_time() - started[0], time.perf_counter() - started[1]))
        elif isinstance(event, Text):
            text += event.text
    return text.strip(), *times[0]


def main(model: str = "smolvlm-256m") -> None:
    with closing(ModelPool(Catalog.load(), load_settings(engine="reference"))) as pool:
        backend = pool.backend(model)
        ask(backend, PromptTurn("user", ("Hello?",)))  # loads it and warms it up
        question = PromptTurn("user", (Picture(draw_page("follow-up")), QUESTIONS[0]))
        answer, *first = ask(backend, question)
        later = PromptTurn("assistant", (answer,)), PromptTurn("user", (QUESTIONS[1],))
        _, *second = ask(backend, question, *later)
        print(f"{model}, {pool.status(model).dtype}, {backend.spec.default_detail} detail")
    for kind, cold, cached in zip(("CPU time", "Clock"), first, second, strict=True):
        print(f"{kind}: {cold:.2f} s, then {cached:.2f} s: {cold / cached:.1f}× faster")


if __name__ == "__main__":
    main(*sys.argv[1:])
