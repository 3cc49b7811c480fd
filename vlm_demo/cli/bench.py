"""`vlm-demo bench`: the fast engine beside its peers and the hardware, as Markdown."""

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
    "A ratio above 1 favours ours; its target is in brackets. Tokens/s count from the first token"
    " to the last. Our four users are four owners, each with a page of their own already read."
    " Plain transformers and OpenVINO run `generate`, which keeps nothing and serves users in turn,"
    " so their figures for a new page and one user also stand for the upload, the follow-up and"
    " four users. Their batch is one `generate` on four prompts of a page's length. llama.cpp's"
    " server uses four parallel slots in both rows."
)
_FORMS = {"s": (1, "{:.2f} s"), "tokens/s": (1, "{:.1f}"), "bytes": (1e9, "{:.2f} GB")}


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
    llama_cpp: Annotated[
        Path | None, Option(metavar="DIR", help="Also time the llama.cpp installed here.")
    ] = None,
    json: Json = False,
) -> None:
    """Time the fast engine beside its peers. Takes minutes; keep the machine idle.

    \b
    Example:
      vlm-demo bench --model smolvlm-256m --detail low --runs 1
    """
    from vlm_demo.diagnostics.bench.results import summarise
    from vlm_demo.diagnostics.bench.run import run_benchmark

    catalog = Catalog.load(settings.catalog)
    if settings.server is not None or any(catalog.resolve(name).server for name in settings.model):
        raise InputError("bench times the local engine, so it cannot use a model on a server.")
    model = settings.model[0] if settings.model else workload.MODEL
    given = {"openvino": openvino, "llama_cpp": llama_cpp}
    peers = {name: place.absolute() for name, place in given.items() if place}
    with Spinner() as progress, TemporaryDirectory(prefix="vlm-demo-bench-") as folder:
        work = workload.Workload(settings, model, detail, max_tokens, runs, Path(folder))
        summary = summarise(run_benchmark(work, peers, progress.show))
    summary["versions"]["vlm-demo"] = __version__
    if json:
        print_json(summary)
    else:
        print(printable(as_markdown(summary)))


def as_markdown(summary: dict[str, Any]) -> str:
    dtype, dependence = summary["dtype"], summary["batch_dependence"]
    setting = (
        f"{summary['model']}, one dense page at {summary['detail']} detail,"
        f" {summary['prompt_tokens']['ours']:,} prompt tokens, {summary['max_tokens']} greedy"
        f" tokens, median of {summary['runs']}. Ours runs in {dtype['ours']}, and plain"
        f" transformers in {dtype['plain']}."
    )
    differing = (
        f"{dependence['differing']} of {dependence['of']} short greedy answers differ between being"
        " asked alone and together."
    )
    paragraphs = [setting, _table(summary), differing, _machine(summary), *_limit(summary)]
    return "\n\n".join([*paragraphs, _METHOD, *summary["notes"]])


def _table(summary: dict[str, Any]) -> str:
    from vlm_demo.diagnostics.bench.results import TITLES

    peers = {name: title for name, title in TITLES.items() if name in summary["prompt_tokens"]}
    ratios = [f"Against {title.split()[0].replace('Plain', 'plain')}" for title in peers.values()]
    cells = [["", *peers.values(), "Ours", *ratios, "Limit", "Of the limit"]]
    for row in summary["rows"]:
        figures = [_figure(row["medians"].get(name), row["unit"]) for name in (*peers, "ours")]
        share = f"{row['share_of_limit']:.0%}" if row["limit"] else "–"
        against = [_ratio(row, name) for name in peers]
        cells.append(
            [row["measure"], *figures, *against, _figure(row["limit"], row["unit"]), share]
        )
    return markdown_table(cells)


def _figure(value: float | None, unit: str) -> str:
    scale, form = _FORMS[unit]
    return "–" if value is None else form.format(value / scale)


def _ratio(row: dict[str, Any], peer: str) -> str:
    shown = f"{row['ratios'][peer]:.2f}×" if peer in row["ratios"] else "–"
    if peer in row["targets"]:
        shown += f" ({row['targets'][peer]:g}×{'' if row['met'][peer] else ', missed'})"
    return shown


def _machine(summary: dict[str, Any]) -> str:
    hardware = summary["hardware"]
    device = "" if hardware["device"] == "CPU" else f"{hardware['device']}, "
    limits = " ".join(map("=".join, hardware["instruction_limits"].items()))
    versions = ", ".join(map(" ".join, summary["versions"].items()))
    return (
        f"Hardware: {device}{hardware['cpu']}{limits and f' limited by {limits}'},"
        f" {hardware['threads']} threads, {hardware['memory_bytes'] / 1e9:.0f} GB,"
        f" {hardware['system']}. Versions: {versions}."
    )


def _limit(summary: dict[str, Any]) -> list[str]:
    if not (work := summary["work"]):
        return []
    rates = summary["hardware"]["rates"]
    products = ", ".join(f"{d} {rate / 1e9:,.0f}" for d, rate in rates["operations_per_s"].items())
    return [
        f"The first token's limit is the tower's and prompt's {work['operations'] / 1e9:,.0f}"
        f" billion operations at the best matrix-product rate measured ({products} billion a"
        f" second). For decoding it is {work['weight_bytes'] / 1e6:,.0f} MB of 8-bit weights and"
        f" {work['token_bytes'] / 1e3:,.0f} kB of 16-bit cache a token, read at each step at the"
        f" {rates['bytes_per_s'] / 1e9:.1f} GB/s measured."
    ]
