"""`vlm-demo batch`: a model over a dataset, with scores."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option

from vlm_demo.cli.options import MODEL, REASON, Json, Pages, Password, with_settings
from vlm_demo.cli.output import Progress, complain, print_json, tell
from vlm_demo.core.errors import InputError, PasswordError, VlmDemoError
from vlm_demo.core.events import Status
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.tasks.batch.asking import Result
    from vlm_demo.tasks.batch.output import OutputFile
    from vlm_demo.tasks.batch.rows import Row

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
        Argument(metavar="DATASET", help="JSONL, JSON, CSV, a folder or a LlamaFactory name."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", help="Gets JSONL, or CSV if its name ends in .csv.")
    ] = Path("generated_predictions.jsonl"),
    dataset_flag: Annotated[str | None, Option("--dataset", hidden=True)] = None,
    dataset_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Holds dataset_info.json. Default: data.")
    ] = None,
    question: Annotated[
        str | None, Option("--question", "-q", help="For a folder, or rows that have none.")
    ] = None,
    fields: Annotated[
        str | None, Option(metavar="A,B", help="Values to read from each file, a column each.")
    ] = None,
    mode: Annotated[
        Literal["direct", "reason"], Option(help="reason compares direct and summary answers.")
    ] = "direct",
    instruction: Annotated[str, Option(help="Follows each question, on a new line.")] = "",
    metric: Annotated[
        str,
        Option(help="Leads the scores: match, exact, relaxed, anls, bleu-4, rouge-1, -2 or -l."),
    ] = "match",
    chains: Annotated[int, Option(min=1, max=5, help="Chains to sample in reason mode.")] = 1,
    max_samples: Annotated[
        int | None, Option(min=1, help="Run only the first rows of each dataset.")
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run every Nth row from the Ith; I starts at 1.")
    ] = None,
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
      vlm-demo batch invoices --fields vendor,date,total --out invoices.csv
    """
    from vlm_demo.media.page_ranges import parse_pages
    from vlm_demo.runtime import Runtime
    from vlm_demo.tasks.batch.datasets import Selection, survey
    from vlm_demo.tasks.batch.export import format_for
    from vlm_demo.tasks.batch.fields import parse_fields
    from vlm_demo.tasks.batch.on_disk import open_dataset
    from vlm_demo.tasks.batch.options import (
        BatchOptions,
        deciding_settings,
        fingerprints,
        system_for_model,
        system_of_template,
        with_system,
    )
    from vlm_demo.tasks.batch.output import OutputFile
    from vlm_demo.tasks.batch.runner import Runner
    from vlm_demo.tasks.batch.scores import Scores, metric_named

    _check_flags(bool(dataset) + bool(dataset_flag), out, mode, chains)
    if pages is not None:
        parse_pages(pages, settings.limits.pdf_pages, "a PDF")  # or each PDF would be a bad row
    scores, selection = Scores(metric_named(metric)), Selection.parse(max_samples, shard)
    system = system_of_template(template) if template else ""
    names = () if fields is None else parse_fields(fields)
    question = (question or "").strip() or ("" if names else None)
    rows = open_dataset(dataset or dataset_flag or "", dataset_dir, question)
    total, notes = survey(rows, selection)
    if mode == "direct" and (settings.summary_model or settings.prompts):
        # Not refused, since the environment may set them for every command.
        notes = [*notes, "--summary-model and --prompts are not used without --mode reason."]
    chat = settings.chat_options
    sampling = replace(chat.sampling, top_k=max(0, top_k), repetition_penalty=repetition_penalty)
    with Runtime(settings) as runtime:
        options = BatchOptions(
            runtime.pool.default_model(),
            replace(chat, sampling=sampling),
            mode,
            instruction,
            names,
            settings.summary_model,
            runtime.prompts,
            chains,
            pages,
            password,
        )
        decided = deciding_settings(options, settings, runtime.pool) | {
            "dataset": rows.digest(),
            "question": question,
            "shard": (selection.shard, selection.shards),
            **({"template": system} if template else {}),
        }
        form = partial(format_for, out.name, options)
        if rows.is_llamafactory and not template:
            system = system_for_model(runtime.chat.backend_for(options.model))

        def selected() -> Iterator["Row"]:
            return with_system(selection.rows(rows), "" if chat.system else system)

        # Fields that were cut short failed, so more room changes no row that has its answer.
        status, free = 0, {"max_tokens"} if names else set()
        is_scored = not names and any(row.labels for row in selected())
        with OutputFile(
            out, form, fingerprints(decided), selected, rows.locate, free, scores.metric, is_scored
        ) as output:
            _recall(output, out, total, max_samples)
            for note in notes:
                tell(note)
            if output.kept < total:
                action = runtime.begin("")
                runner = Runner(runtime.reason, options, rows.locate, action)
                try:
                    events = runner.results(output.remaining(), concurrency)
                    status = _follow(events, output, out, total)
                finally:
                    action.cancel()
            output.finish()
            for row in output.rows():
                scores.add(row)
    _conclude(scores.report(), rows.name, out, json)
    raise Exit(status or int(scores.failed > 0))


def _check_flags(datasets: int, out: Path, mode: str, chains: int) -> None:
    if datasets != 1:
        raise InputError("Name one dataset: a table, a folder or an entry of dataset_info.json.")
    if str(out) == "-":
        raise InputError("Give --out a file's name; standard output is for the scores.")
    if mode == "direct" and chains > 1:
        raise InputError("--chains needs --mode reason.")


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


def _recall(output: "OutputFile", out: Path, total: int, max_samples: int | None) -> None:
    count = output.kept + output.again + output.others
    if max_samples and count > total:
        raise InputError(f"{out} already has {count:,} rows, more than --max-samples allows.")
    if count:
        again = f"; asking {output.again:,} again" if output.again else ""
        others = f"; keeping {output.others:,} that this run would not ask" if output.others else ""
        tell(f"{out} has {output.kept:,} of {total:,} rows from an earlier run{again}{others}.")


def _follow(
    events: Iterable["Status | Result"], output: "OutputFile", out: Path, total: int
) -> int:
    """The exit status: 2 if a row's input was bad, or else 1 if a row failed."""
    from vlm_demo.tasks.batch.runner import Pace

    pace, complaints, exit_status = Pace(total, output.kept), 0, 0
    with Progress() as progress:
        try:
            for event in events:
                pace.note(event)
                status = event.text if isinstance(event, Status) else ""
                if not isinstance(event, Status):
                    output.add(event)
                if not isinstance(event, Status) and (error := event.error):
                    exit_status = max(exit_status, 2 if isinstance(error, InputError) else 1)
                    if (complaints := complaints + 1) <= _MOST_COMPLAINTS:
                        progress.hide()
                        hint = " Give it with --password." * isinstance(error, PasswordError)
                        complain(f"row {event.row['id']}: {error}{hint}")
                line = " · ".join(filter(None, [pace.count, pace.time_left or status]))
                progress.show(line, now=pace.made == 1 and not status)
        except (VlmDemoError, KeyboardInterrupt):
            if output.is_begun:
                progress.hide()
                tell(f"{out} has {pace.count}; run the same command again to continue.")
                output.settle()
            raise
    return exit_status


def _print_scores(report: dict[str, Any]) -> None:
    from vlm_demo.tasks.batch.scores import TITLES, describe_counts, describe_findings

    print(describe_counts(report))
    compared = report.get("reasoning", {})
    direct = compared.get("direct_scores")
    if direct:
        print(f"{'':16}{'direct':>8}{'summary':>9}")
    for name in sorted(report["scores"], key=lambda name: name != report["metric"]):
        beside = f"{direct[name]:8.2f}" if direct else ""
        print(f"{TITLES[name]:16}{beside}{report['scores'][name]:9.2f}")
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
    for line in describe_findings(report):
        print(line)
