"""`vlm-demo batch`: a model over a dataset, with scores."""

import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, REASON, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Spinner, complain, explain, print_json, printable, tell
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.tasks.batch.runner import Result
    from vlm_demo.tasks.batch.task import BatchRun
    from vlm_demo.tasks.extract.fields import Field

Fields = Annotated[
    str | None,
    Option(metavar="A,B:TYPE", help="Values to read: text, number, money, date, boolean or a|b."),
]
Schema = Annotated[
    Path | None, Option(metavar="FILE", help="The fields as a JSON Schema, line items too.")
]
Labels = Annotated[
    Path | None, Option(metavar="FILE", help="A table: a file column, and one for each field.")
]

_MOST_COMPLAINTS = 20
# The flags of LlamaFactory's vllm_infer.py: those that we have, and advice for the rest.
_SAME_AS = {
    "model-name-or-path": "model",
    "adapter-name-or-path": "adapter",
    "save-name": "out",
    "max-new-tokens": "max-tokens",
    "default-system": "system",
}
_ON_A_SERVER = "start `vllm serve` with those options, and give its address with --server"
_INSTEAD = {
    "vllm-config": _ON_A_SERVER,
    "pipeline-parallel-size": _ON_A_SERVER,
    "cutoff-len": "prompts are never cut; VLM_DEMO_LIMIT_CONTEXT_TOKENS bounds the context",
    "batch-size": "--concurrency sets how many rows run at once",
    "matrix-save-name": "add --json and send standard output to a file",
    **dict.fromkeys(["image-max-pixels", "image-min-pixels"], "use --detail low, medium or high"),
    **dict.fromkeys(["video-fps", "video-maxlen"], "leave it out; frames are spread evenly"),
    **dict.fromkeys(["skip-special-tokens", "enable-thinking"], "leave it out"),
}


def our_flag(name: str) -> str:
    ours = name.replace("_", "-")
    if ours in _INSTEAD:
        raise InputError(f"--{name} does not apply here: {_INSTEAD[ours]}.")
    return _SAME_AS.get(ours, ours)


@with_settings({**MODEL, **REASON})
def batch(
    settings: Settings,
    dataset: Annotated[
        str | None,
        Argument(metavar="DATASET", help="A table, a folder, a zip or a LlamaFactory name."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", help="JSONL, or .csv, .tsv, .xlsx or .parquet.")
    ] = Path("generated_predictions.jsonl"),
    dataset_flag: Annotated[str | None, Option("--dataset", hidden=True)] = None,
    dataset_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Holds dataset_info.json. Default: data.")
    ] = None,
    question: Annotated[
        str | None, Option("--question", "-q", help="For a folder, or rows that have none.")
    ] = None,
    fields: Fields = None,
    schema: Schema = None,
    labels: Labels = None,
    mode: Annotated[
        Literal["direct", "reason"], Option(help="reason compares direct and summary answers.")
    ] = "direct",
    instruction: Annotated[str, Option(help="Follows each question, on a new line.")] = "",
    metric: Annotated[
        str,
        Option(help="Leads the scores: match, exact, contains, relaxed, anls, bleu-4, rouge-l."),
    ] = "match",
    chains: Annotated[int, Option(min=1, max=5, help="Chains to sample in reason mode.")] = 1,
    max_samples: Annotated[
        int | None, Option(min=1, help="Run only the first rows of each dataset.")
    ] = None,
    shard: Annotated[
        str, Option(metavar="I/N", help="Run every Nth row from the Ith; I starts at 1.")
    ] = "1/1",
    concurrency: Annotated[
        int | None, Option(min=1, max=256, help="Rows at once. Default: suits the engine.")
    ] = None,
    top_k: Annotated[int, Option(min=-1, help="Sample among so many tokens; 0 is all.")] = 0,
    repetition_penalty: Annotated[
        float | None, Option(min=0.01, max=10, help="1 is none. Default: the checkpoint's.")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="NAME", help="LlamaFactory's, for its system prompt.")
    ] = None,
    pages: Pages = None,
    password: Password = None,
    json: Json = False,
) -> None:
    """Run a model over a dataset, and score its answers.

    A bad row is written with its cause, and the run goes on. A rerun asks only the rows that
    failed or were not reached. The flag names of LlamaFactory's vllm_infer.py work too.

    \b
    Example:
      vlm-demo batch questions.csv --out answers.jsonl --mode reason
      vlm-demo batch invoices --fields vendor,date:date,total:money --out invoices.xlsx
    """
    from vlm_demo.media.page_ranges import parse_pages
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.batch.finding import open_dataset
    from vlm_demo.tasks.batch.options import BatchOptions, system_of_template
    from vlm_demo.tasks.batch.scores import Scores, metric_named

    _check_flags(bool(dataset) + bool(dataset_flag), out, mode, chains)
    if pages is not None:
        parse_pages(pages, settings.limits.pdf_pages, "a PDF")  # or each PDF would be a bad row
    scores, dealt = Scores(metric_named(metric)), _parse_shard(shard)
    system = system_of_template(template) if template else None
    wanted = read_fields(fields, schema)
    question = (question or "").strip() or ("" if wanted else None)
    given = dataset or dataset_flag or ""
    data = open_dataset(given, dataset_dir, question, wanted, labels, settings.limits)
    data.max_samples, data.shard = max_samples, dealt
    if mode == "direct" and (settings.summary_model or settings.prompts):
        # Not refused, since the environment may set them for every command.
        data.notes.append("--summary-model and --prompts are not used without --mode reason.")
    chat = settings.chat_options
    sampling = replace(chat.sampling, top_k=max(0, top_k), repetition_penalty=repetition_penalty)
    with Runtime(settings) as runtime:
        options = BatchOptions(
            runtime.pool.default_model(),
            replace(chat, sampling=sampling),
            mode,
            instruction,
            wanted,
            settings.summary_model,
            runtime.prompts,
            chains,
            pages,
            password,
        )
        with runtime.batch.open(data, options, out, scores.metric, system=system) as run:
            for note in run.recalled + run.notes:
                tell(note)
            action = runtime.begin("")
            try:
                status = _follow(run, run.advance(action, concurrency))
            finally:
                action.cancel()
            for row in run.rows():
                scores.add(row)
    _conclude(scores.report(), data.name, out, json)
    raise Exit(status or int(scores.failed > 0))


def read_fields(fields: str | None, schema: Path | None) -> tuple["Field", ...]:
    from vlm_demo.tasks.extract.fields import parse_fields
    from vlm_demo.tasks.extract.schema import read_schema

    if schema and fields is not None:
        raise InputError("Give --fields or --schema, not both.")
    if schema:
        return read_schema(schema, str(schema))
    return () if fields is None else parse_fields(fields)


def _check_flags(datasets: int, out: Path, mode: str, chains: int) -> None:
    if datasets != 1:
        raise InputError("Name one dataset: a table, a folder or an entry of dataset_info.json.")
    if str(out) == "-":
        raise InputError("Give --out a file's name; standard output is for the scores.")
    if mode == "direct" and chains > 1:
        raise InputError("--chains needs --mode reason.")


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"{shard!r} is not a shard: write I/N with I from 1 to N, as in 1/4.")
    return int(found[1]), int(found[2])


def _follow(run: "BatchRun", events: Generator["Status | Result", None, None]) -> int:
    """The exit status: 2 if a row's input was bad, or else 1 if a row failed."""
    pace, complaints, exit_status = run.pace, 0, 0
    with Spinner() as progress, closing(events):
        try:
            for event in events:
                if isinstance(event, Status):
                    progress.show(f"{pace.count} · {pace.time_left or event.text}")
                    continue
                if error := event.error:
                    exit_status = max(exit_status, 2 if isinstance(error, InputError) else 1)
                    if (complaints := complaints + 1) <= _MOST_COMPLAINTS:
                        progress.hide()
                        complain(f"row {event.row['id']}: {explain(error)}")
                line = " · ".join(filter(None, [pace.count, pace.time_left]))
                progress.show(line, now=pace.made == 1)
        except (VlmDemoError, KeyboardInterrupt):
            if pace.done:
                progress.hide()
                tell(f"{run.name} has {pace.count}; run the same command again to continue.")
            raise
    return exit_status


def _conclude(report: dict[str, Any], dataset: str, out: Path, json: bool) -> None:
    failed, rows = report["failed"], report["rows"]
    if failed == rows > 0:
        complain(f"No row of {dataset} could be answered; {out} gives the causes.")
        return
    tell(f"Wrote {out}.")
    (print_json if json else _print_scores)(report)
    if failed:
        complain(
            f"{failed:,} of {rows:,} rows failed; {out} gives the causes."
            " Run the same command to try them again."
        )


def _print_scores(report: dict[str, Any]) -> None:
    from vlm_demo.tasks.batch.scores import (
        TITLES,
        describe_costs,
        describe_counts,
        describe_findings,
    )

    print(describe_counts(report))
    compared = report.get("reasoning", {})
    direct = compared.get("direct_scores")
    if direct:
        print(f"{'':16}{'direct':>8}{'summary':>9}")
    for name in sorted(report["scores"], key=lambda name: name != report["metric"]):
        beside = f"{direct[name]:8.2f}" if direct else ""
        print(f"{TITLES[name]:16}{beside}{report['scores'][name]:9.2f}")
    for name, score in report.get("fields", {}).items():
        print(f"{printable(name):16}{score:9.2f}")
    if report.get("fields"):
        print(f"{'All values':16}{report['score']:9.2f}")
    if direct:
        print(f"\nBy {TITLES[report['metric']]}:")
        for side in ("direct", "summary"):
            score, (low, high) = compared[side]["score"], compared[side]["interval"]
            print(f"{side.title()}: {score:.1f} (95% interval {low:.1f} to {high:.1f})")
        for group in ("agree", "differ"):
            if (found := compared[group])["rows"]:
                print(
                    f"Where they {group} ({found['rows']:,}):"
                    f" direct {found['direct']:.1f}, summary {found['summary']:.1f}"
                )
    for line in filter(None, [*describe_findings(report), describe_costs(report)]):
        print(printable(line))
