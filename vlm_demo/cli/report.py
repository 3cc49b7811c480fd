"""`vlm-demo report`: runs side by side, as one HTML file."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_demo.cli.batch import Fields, Labels, Schema, read_fields
from vlm_demo.cli.options import Json, Password, with_settings
from vlm_demo.cli.output import print_json, printable, tell
from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import Settings


@with_settings({})
def report(
    settings: Settings,
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Outputs of batch.")],
    out: Annotated[Path, Option(metavar="FILE", help="Gets the HTML.")] = Path("report.html"),
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Score by it. Default: each column with a few values."),
    ] = None,
    metric: Annotated[str | None, Option(help="As for batch. Default: the runs' own.")] = None,
    labels: Labels = None,
    fields: Fields = None,
    schema: Schema = None,
    dataset: Annotated[
        str | None, Option(metavar="PATH", help="Where the documents are now, for crops.")
    ] = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Compare runs of batch, or show one, in an HTML file that needs nothing else.

    \b
    Example:
      vlm-demo report small.jsonl large.jsonl --out report.html
    """
    from vlm_demo.media.disk import FileStore
    from vlm_demo.prompt.files import Files
    from vlm_demo.tasks.batch.scores import describe_counts, metric_named
    from vlm_demo.tasks.report.comparison import compare
    from vlm_demo.tasks.report.html import document
    from vlm_demo.tasks.report.runs import RunReader
    from vlm_demo.tasks.resumable import explained, write_whole

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"{out} cannot take the report; give --out a name that ends in .html.")
    with closing(Files(FileStore(None), settings.limits)) as files:
        reader = RunReader(files, password, dataset, labels, read_fields(fields, schema))
        read = [reader.read(path) for path in runs]
        found = compare(read, metric and metric_named(metric), by or ())
        with explained(out):
            out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, document(found))
    for note in dict.fromkeys([*reader.notes, f"Wrote {out}."]):
        tell(note)
    if json:
        print_json(found.as_json())
        return
    for each in found.runs:
        mean, score = each.scores.overall, "no labels"
        if mean.count:
            low, high = mean.interval
            score = f"{mean.percent:.1f} (95% interval {low:.1f} to {high:.1f})"
        counts = describe_counts(each.scores.report())
        print(printable(f"{each.letter}: {each.run.name}, {counts}: {score}"))
    for comparison in found.comparisons:
        print(comparison.verdict)
