"""The figures of a run, and the checks that it failed."""

from collections import Counter
from dataclasses import dataclass, field

from scripts.load.orders import ROUTES, Order, Outcome
from scripts.load.server import Holdings

MOST_GROWTH = 0.10
_TROUBLE = ("Traceback", "Internal Server Error", "Exception ignored", "was never retrieved")


@dataclass
class Report:
    figures: dict[str, object] = field(default_factory=dict)
    failures: list[tuple[str, str]] = field(default_factory=list)

    def fail(self, check: str, detail: str) -> None:
        self.failures.append((check, detail))

    def table(self) -> str:
        counts = Counter(check for check, _ in self.failures)
        checks = ", ".join(f"{check} {count}" for check, count in counts.items())
        rows = {**self.figures, "Failed checks": checks or "none"}
        return "| Figure | Value |\n|---|---|\n" + "\n".join(
            f"| {name} | {value} |" for name, value in rows.items()
        )

    def describe(self, orders: list[Order]) -> None:
        routes, mishaps = Counter(o.route for o in orders), Counter(o.mishap for o in orders)
        files = Counter(
            o.file.suffix == ".pdf" for o in orders if o.file and o.mishap != "bad file"
        )
        last: dict[int, str] = {}
        switches = 0
        for order in orders:
            switches += last.get(order.user, order.model) != order.model
            last[order.user] = order.model
        self.figures |= {
            "Users, requests": f"{len(last)}, {len(orders)}",
            **{route: routes[route] for route in ROUTES},
            "With a picture, with a PDF": f"{files[False]}, {files[True]}",
            "Stopped, disconnected, with a bad file": ", ".join(
                str(mishaps[name]) for name in ("stop", "disconnect", "bad file")
            ),
            "Model switches": switches,
        }

    def compare_answers(
        self, orders: list[Order], loaded: dict[str, Outcome], alone: dict[str, Outcome]
    ) -> None:
        pairs = [(o, loaded[o.tag], alone[o.tag]) for o in orders if o.tag in loaded.keys() & alone]
        for order, got, right in pairs:
            name = f"{order.tag} ({order.route})"
            if bool(got.refusal) != (order.mishap == "bad file"):
                self.fail("error", f"{name}: {got.refusal or 'a bad file was accepted'}")
            elif not _agree(order, got, right):
                self.fail("wrong answer", f"{name} got {got}, but alone {right}")
        whole = [tuple(right.answers) for order, _, right in pairs if not order.mishap]
        begun = sum(any(got.answers[:1]) for order, got, _ in pairs if order.is_cut_off)
        self.figures |= {
            "Whole answers compared, different ones among them": f"{len(whole)}, {len(set(whole))}",
            "Cut-off answers compared": begun,
        }

    def compare_holdings(self, early: Holdings, late: Holdings, after: int) -> None:
        when = f"after request {after}, at the end"
        for name, count in late.counts.items():
            self.figures[f"{name.capitalize()} {when}"] = f"{early.counts[name]}, {count}"
            if count > early.counts[name]:
                new = f": {dict(late.threads - early.threads)}" if name == "threads" else ""
                self.fail(f"leaked {name}", f"from {early.counts[name]} to {count}{new}")
        growth = late.memory_mb / early.memory_mb - 1
        memory = f"{early.memory_mb:.0f} MB, {late.memory_mb:.0f} MB ({growth:+.1%})"
        self.figures |= {
            f"Idle pool threads {when}": f"{early.spare_threads}, {late.spare_threads}",
            f"PDF workers {when}": f"{early.pdf_readers}, {late.pdf_readers}",
            f"Memory {when}": memory,
        }
        if growth > MOST_GROWTH:
            self.fail("memory", memory)

    def judge_ending(self, status: int | None, orphans: int, seconds: float) -> None:
        ending = f"still running after {seconds} s" if status is None else f"status {status}"
        self.figures["SIGTERM in mid-answer"] = ending = f"{ending}, {orphans} processes left"
        if status != 0 or orphans:
            self.fail("SIGTERM", ending)

    def read_log(self, log: str) -> None:
        if found := [log.index(sign) for sign in _TROUBLE if sign in log]:
            self.fail("log", log[min(found) :][:4000])
        self.figures["Tracebacks in the log"] = log.count("Traceback")


def _agree(order: Order, got: Outcome, right: Outcome) -> bool:
    if not order.is_cut_off:
        return got == right and bool(got.refusal or any(got.answers))
    # Only the first answer: a later stage depends on how far the earlier ones got.
    begun, whole = "".join(got.answers[:1]).strip(), right.answers[0].strip()
    return begun.startswith(whole) or whole.startswith(begun)
