"""`vlm-demo models`: the catalog, and downloading ahead of a demo."""

import re
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlm_demo.cli.options import CATALOG, Json, with_settings
from vlm_demo.cli.output import Progress, print_json, tell
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.settings import Settings

app = typer.Typer(rich_markup_mode=None)
_UNWRAPPED_WIDTH = 220


@app.callback(invoke_without_command=True)
@with_settings(CATALOG)
def models(settings: Settings, context: typer.Context, json: Json = False) -> None:
    """List the named models.

    \b
    Example:
      vlm-demo models pull smolvlm-500m
    """
    if context.invoked_subcommand:
        context.obj = settings.catalog  # so that --catalog may also come before `pull`
        return
    from vlm_demo.backends.checkpoints.downloads import is_downloaded

    entries = Catalog.load(settings.catalog).entries
    if json:
        print_json([{**_fields(e), "downloaded": is_downloaded(e)} for e in entries])
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("Name", no_wrap=True)
    for heading in ("Family", "Size", "Download", "Licence", "Good at"):
        table.add_column(heading, overflow="fold")
    for entry in entries:
        size = f"{entry.billion_parameters:.1f}B" if entry.billion_parameters else ""
        download = f"{entry.download_gb:.1f} GB" if entry.download_gb else ""
        download = "on disk" if is_downloaded(entry) else download
        download = "on a server" if entry.server else download
        kind = (entry.family, "LoRA" if entry.adapter else "", entry.quantize)
        family = " + ".join(part for part in kind if part and part != "none")
        cells = (entry.name, family, size, download, entry.licence, entry.good_at)
        table.add_row(*map(Text, cells))
    (Console() if Console().is_terminal else Console(width=_UNWRAPPED_WIDTH)).print(table)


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

    `reranker` is the small model that orders the pages of a long PDF.

    \b
    Example:
      vlm-demo models pull qwen2-vl-2b llava-1.5-7b reranker
    """
    from vlm_demo.backends.checkpoints import downloads
    from vlm_demo.tasks.reranker_files import pull_reranker

    catalog = Catalog.load(settings.catalog or context.obj)
    for name in names:
        if catalog.resolve(name).server:
            tell(f"{name} runs on a server, so there is nothing to download.")
            continue
        with Progress() as progress:
            if name in ("reranker", settings.reranker):
                progress.show(f"Downloading {settings.reranker}")
                folder = pull_reranker(settings.reranker)
            else:
                folder = downloads.pull(catalog.resolve(name), progress.show, catalog)
        print(folder)
