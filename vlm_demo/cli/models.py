"""`vlm-demo models`: the catalog, and downloading ahead of a demo."""

import csv
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlm_demo.backends.local.machine.hardware import (
    Gpu,
    Hardware,
    Machine,
    choose_dtype,
    choose_hardware,
    free_cpu_memory,
)
from vlm_demo.backends.local.machine.placement import (
    Bytes,
    Footprint,
    placements,
    size_text,
    within_budget,
)
from vlm_demo.cli.options import CATALOG, Json, with_settings
from vlm_demo.cli.output import Spinner, print_json, tell
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import Settings

app = typer.Typer(rich_markup_mode=None)
_UNWRAPPED_WIDTH = 220
_SMALL_MODELS = ("reranker", "embedder", "reader")  # each is a setting
_ASK_DRIVER = (
    "nvidia-smi",
    "--query-gpu=index,name,memory.total,memory.free,compute_cap",
    "--format=csv,noheader,nounits",
)


@app.callback(invoke_without_command=True)
@with_settings(CATALOG)
def models(settings: Settings, context: typer.Context, json: Json = False) -> None:
    """List the named models: their sizes, which are on disk and which fit this machine.

    \b
    Example:
      vlm-demo models pull smolvlm-500m
    """
    if context.invoked_subcommand:
        context.obj = settings.catalog  # so that --catalog may also come before `pull`
        return
    from vlm_demo.backends.checkpoints.downloads import find_on_disk
    from vlm_demo.backends.local.load_planning import parameters_of

    hardware, free = _survey(settings.device)
    free, dtype = within_budget(free, settings.memory_gb), choose_dtype(hardware, settings.dtype)
    rows = []
    for entry in Catalog.load(settings.catalog).entries:
        snapshot, fits = find_on_disk(entry), None
        if not entry.server and (parameters := parameters_of(entry, snapshot)):
            rounding = (entry.quantize or settings.quantize) if hardware.is_gpu else "none"
            fits = bool(placements(Footprint.estimate(parameters, dtype.value, rounding), free))
        downloaded = snapshot is not None and snapshot.is_complete()
        rows.append({**_fields(entry), "downloaded": downloaded, "fits": fits})
    if json:
        print_json(rows)
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("Name", no_wrap=True)
    for heading in ("Family", "Size", "Download", "Memory", "Licence", "Good at"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, _cells(row)))
    (Console() if Console().is_terminal else Console(width=_UNWRAPPED_WIDTH)).print(table)
    tell(f"Memory: {size_text(sum(free.values()))} free on the {hardware.title}, in {dtype.value}.")


def _survey(device: str) -> tuple[Hardware, Bytes]:
    """The device that a model would take, and its free memory, without the wait for torch."""
    gpus: list[Gpu] = []
    free: dict[int, int] = {}
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        cards = subprocess.check_output(_ASK_DRIVER, text=True, timeout=10).splitlines()
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        for index, name, total, unused, capability in csv.reader(cards, skipinitialspace=True):
            if shown is None or index in shown.split(","):
                major, minor = map(int, capability.split("."))
                free[len(gpus)] = int(unused) * 2**20
                gpus.append(Gpu(len(gpus), name, int(total) * 2**20, (major, minor)))
    apple = (sys.platform, platform.machine()) == ("darwin", "arm64")
    cpu = Path("/proc/cpuinfo")
    bfloat16 = cpu.is_file() and "bf16" in cpu.read_text()
    hardware = choose_hardware(Machine(tuple(gpus), "", apple, apple, bfloat16), device)
    if hardware.gpus:
        return hardware, {f"cuda:{gpu.index}": free[gpu.index] for gpu in hardware.gpus}
    if hardware.is_gpu:  # macOS makes way for a model, up to about this share
        memory = psutil.virtual_memory()
        return hardware, {"mps": max(memory.available, memory.total // 2)}
    return hardware, {"cpu": free_cpu_memory()}


def _cells(row: dict[str, Any]) -> list[str]:
    kind = (row["family"], row["adapter"] and "LoRA", row["quantize"])
    download = f"{row['download_gb']:.1f} GB" if row["download_gb"] else ""
    download += " on disk" * row["downloaded"]
    return [
        row["name"],
        " + ".join(part for part in kind if part and part != "none"),
        f"{row['billion_parameters']:.1f}B" if row["billion_parameters"] else "",
        "on a server" if row["server"] else download.strip(),
        {True: "fits", False: "too big", None: ""}[row["fits"]],
        row["licence"],
        row["good_at"],
    ]


def _fields(entry: ModelEntry) -> dict[str, Any]:
    """A server's address may hold a password, or a key in its query."""
    fields = entry.model_dump()
    if entry.server:
        fields["server"] = re.sub(r"(?<=//).*@|^[^/]*@|[?#].*", "", entry.server)
    return fields


@app.command()
@with_settings(CATALOG)
def pull(
    settings: Settings,
    context: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="Catalog names, Hub ids, or `reranker`.")
    ],
) -> None:
    """Download models now, with their adapters, and print the folder of each.

    `reranker` also brings the other small models that a question about a long PDF needs.

    \b
    Example:
      vlm-demo models pull qwen2-vl-2b llava-1.5-7b reranker
    """
    from vlm_demo.backends.checkpoints import downloads
    from vlm_demo.tasks.encoder_files import pull_encoder

    catalog = Catalog.load(settings.catalog or context.obj)
    small = {kind: getattr(settings, kind) for kind in _SMALL_MODELS}
    small = {kind: source for kind, source in small.items() if source.lower() != "none"}
    for name in names:
        if name in _SMALL_MODELS and name not in small:
            variable = f"VLM_DEMO_{name.upper()}"
            raise InputError(f"The {name} is turned off; unset {variable} to download it.")
        if catalog.resolve(name).server:
            tell(f"{name} runs on a server, so there is nothing to download.")
            continue
        with Spinner() as progress:
            for source in small.values() if name == "reranker" else ():
                pull_encoder(source, progress.show)
            if name in (*small, *small.values()):
                folder = pull_encoder(small.get(name, name), progress.show)
            else:
                folder = downloads.pull(catalog.resolve(name), progress.show, catalog)
        print(folder)
