"""`vlm-demo check`: whether this machine gives right answers, and how fast."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from vlm_demo import __version__
from vlm_demo.cli.options import MODEL, Flags, Json, with_settings
from vlm_demo.cli.output import Spinner, markdown_table, print_json, printable, show_trace
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import EngineName, Settings

if TYPE_CHECKING:
    from vlm_demo.diagnostics.check.run import Check, CheckResults
    from vlm_demo.diagnostics.check.speed import Speed

_FLAGS: Flags = {
    "model": Annotated[
        list[str] | None,
        Option(help="Real weights: a catalog name, Hub id or folder. May be repeated."),
    ],
    "engine": Annotated[EngineName | None, Option(help="Check only this one. Default: both.")],
    **{name: MODEL[name] for name in ("catalog", "device", "dtype", "trust_remote_code")},
}


@with_settings(_FLAGS)
def check(settings: Settings, json: Json = False) -> None:
    """Check both engines against plain transformers on this machine, and time them.

    Without --model it needs no network: it builds four 7B models with random weights on a CUDA
    GPU with 30 GB free, and smaller copies of them elsewhere. Exits 1 if a check fails.

    \b
    Example:
      vlm-demo check --device cuda:0
    """
    catalog = Catalog.load(settings.catalog)
    if settings.server is not None or any(catalog.resolve(name).server for name in settings.model):
        raise InputError("check tries this machine, so it cannot use a model on a server.")
    from vlm_demo.diagnostics.check.run import Observer, run_checks
    from vlm_demo.diagnostics.check.speed import TARGETS

    with Spinner() as progress:

        def show(done: "Check") -> None:
            progress.hide()
            if not json:
                print(printable(_line(done)), flush=True)

        results = run_checks(settings, Observer(progress.show, show, show_trace))
    results.versions["vlm-demo"] = __version__
    passed = all(check.passed for check in results.checks)
    if json:
        print_json({"passed": passed, **asdict(results), "targets": TARGETS})
    else:
        print(printable(_summary(results, TARGETS)))
    if not passed:
        raise Exit(1)


def _line(check: "Check") -> str:
    return f"{'ok' if check.passed else 'FAILED':6} {check.model}, {check.name}: {check.detail}"


def _summary(results: "CheckResults", targets: dict[str, float]) -> str:
    heads = ["", "Prompt", "First token", "Tokens/s, one user", "Eight users", "Peak memory"]
    versions = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    failed = [check for check in results.checks if not check.passed]
    verdict = f"{len(failed)} of {len(results.checks)} checks failed:" if failed else "All passed."
    paragraphs = [
        markdown_table([heads, *map(_row, results.speed)]),
        "\n".join(
            _against(row, targets) for row in results.speed if row.engine == "fast" and row.ratios
        ),
        f"{results.device}, {results.dtype}, in {results.seconds:.0f} s. Versions: {versions}.",
        *results.notes,
        "\n".join([verdict, *map(_line, failed)]),
    ]
    return "".join(f"\n{paragraph}\n" for paragraph in paragraphs if paragraph).rstrip()


def _against(speed: "Speed", targets: dict[str, float]) -> str:
    ratios = []
    for name, ratio in (speed.ratios or {}).items():
        verdict = f"{targets[name]:g}×: {'met' if ratio >= targets[name] else 'missed'}"
        users = name.replace("_", " ")
        ratios.append(f"{ratio:.1f}× plain for {users} (the target on CUDA is {verdict})")
    return f"{speed.model}, fast: {', '.join(ratios)}."


def _row(speed: "Speed") -> list[str]:
    users = speed.eight_users_tokens_per_s
    return [
        f"{speed.model}, {speed.engine}",
        f"{speed.prompt_tokens:,}",
        f"{speed.first_token_s:.2f} s",
        f"{speed.tokens_per_s:.1f}",
        "–" if users is None else f"{users:.1f}",
        f"{speed.peak_memory_bytes / 1e9:.1f} GB",
    ]
