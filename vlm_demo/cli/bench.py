"""`vlm-demo bench`: the fast engine against plain transformers, as Markdown."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Option

from vlm_demo import __version__
from vlm_demo.cli.options import MODEL, Flags, Json, with_settings
from vlm_demo.cli.output import Spinner, markdown_table, print_json, printable
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Detail
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench import workload

_FLAGS: Flags = {
    "model": Annotated[
        str | None, Option(help=f"Catalog name, Hub id or folder. Default: {workload.MODEL}.")
    ],
    **{
        name: MODEL[name] for name in ("catalog", "adapter", "device", "dtype", "trust_remote_code")
    },
}
_METHOD = (
    "Ours is timed by the clock at the chat task's stream, and writes the tokens that plain"
    " transformers chose. Plain transformers cannot read at upload, so both of the first two rows"
    " have its time for a new picture. It gives four answers in turn, and its total counts"
    " only the time spent writing, which makes it the one-user rate; ours counts all the time from"
    " the four questions to the last token."
)


@with_settings(_FLAGS)
def bench(
    settings: Settings,
    detail: Annotated[Detail, Option(help="Pixel budget.")] = workload.DETAIL,
    max_tokens: Annotated[int, Option(min=2, help="Length of each answer.")] = workload.MAX_TOKENS,
    runs: Annotated[int, Option(min=1, help="Runs to take the median of.")] = workload.RUNS,
    openvino: Annotated[
        Path | None,
        Option(metavar="PYTHON", help="Also time OpenVINO int8, with this environment's Python."),
    ] = None,
    json: Json = False,
) -> None:
    """Time the fast engine against plain transformers. Takes minutes; keep the machine idle.

    \b
    Example:
      vlm-demo bench --model smolvlm-256m --detail low --runs 1
    """
    from vlm_demo.diagnostics.bench.run import run_benchmark, summarise

    catalog = Catalog.load(settings.catalog)
    if settings.server is not None or any(catalog.resolve(name).server for name in settings.model):
        raise InputError("bench times the local engine, so it cannot use a model on a server.")
    model = settings.model[0] if settings.model else workload.MODEL
    with Spinner() as progress, TemporaryDirectory(prefix="vlm-demo-bench-") as folder:
        work = workload.Workload(settings, model, detail, max_tokens, runs, Path(folder))
        summary = summarise(run_benchmark(work, openvino, progress.show))
    summary["versions"]["vlm-demo"] = __version__
    if json:
        print_json(summary)
    else:
        print(printable(as_markdown(summary)))


def as_markdown(summary: dict[str, Any]) -> str:
    peer = [_openvino(summary)] if summary["openvino"] else []
    paragraphs = [_setting(summary), _table(summary["rows"]), _memory(summary["memory"]), *peer]
    return "\n\n".join([*paragraphs, _machine(summary), _METHOD, *summary["notes"]])


def _setting(summary: dict[str, Any]) -> str:
    dtype = summary["dtype"]
    trials = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in dtype["trials_s"].items())
    return (
        f"{summary['model']}, one dense page at {summary['detail']} detail,"
        f" {summary['prompt_tokens']:,} prompt tokens on both sides, {summary['max_tokens']} greedy"
        f" tokens, median of {summary['runs']}. Ours runs in {dtype['ours']}, and plain"
        f" transformers in {dtype['plain']}{f' (short trial: {trials})' if trials else ''}."
    )


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [["", "Plain", "Ours", "Ratio", "Target", "Met"]]
    for row in rows:
        form = "{:.2f} s" if row["unit"] == "s" else "{:.1f}"
        figures = {"plain": form, "ours": form, "ratio": "{:.2f}×", "target": "{:g}×"}
        shown = ("–" if row[key] is None else f.format(row[key]) for key, f in figures.items())
        cells.append([row["measure"], *shown, {True: "yes", False: "NO", None: "–"}[row["met"]]])
    return markdown_table(cells)


def _memory(memory: dict[str, Any]) -> str:
    from vlm_demo.diagnostics.bench.run import MEMORY_FACTOR

    int8 = f" ({_gb(memory['int8_bytes'])} with int8)" if memory["int8_bytes"] else ""
    return (
        f"Peak memory: plain {_gb(memory['plain_bytes'])}, ours {_gb(memory['ours_bytes'])}{int8}."
        f" The bound is {MEMORY_FACTOR}× plain plus the cache budget of"
        f" {_gb(memory['cache_budget_bytes'])}, or {_gb(memory['bound_bytes'])}"
        f"{_verdict(memory['met'])}."
    )


def _openvino(summary: dict[str, Any]) -> str:
    peer = summary["openvino"]
    return (
        f"Three questions about one page, {summary['max_tokens']} tokens an answer: OpenVINO int8"
        f" {peer['openvino_s']:.1f} s, ours {peer['ours_s']:.1f} s ({peer['ratio']:.2f}×). The"
        f" target is to finish sooner{_verdict(peer['met'])}. OpenVINO runs through optimum-intel's"
        f" `generate`, which reads the page again for each question ({_list(peer['versions'])})."
    )


def _machine(summary: dict[str, Any]) -> str:
    hardware = summary["hardware"]
    device = "" if hardware["device"] == "CPU" else f"{hardware['device']}, "
    return (
        f"Hardware: {device}{hardware['cpu']}, {hardware['threads']} threads,"
        f" {'with' if hardware['native_bfloat16'] else 'without'} native bfloat16,"
        f" {hardware['memory_bytes'] / 1e9:.0f} GB, {hardware['system']}."
        f" Versions: {_list(summary['versions'])}."
    )


def _verdict(met: bool | None) -> str:
    return {True: ": met", False: ": NOT met", None: ""}[met]


def _list(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
