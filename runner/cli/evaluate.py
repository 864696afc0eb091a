"""Score a run's model, print the metrics as one JSON line, and save them in the run."""

import json
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from runner.cli.arguments import stored_run_parser
from runner.cli.repeats import code_for_job
from runner.errors import ConfigError
from runner.report.best import fold_runs, is_sweep
from runner.report.row_file import row_file
from runner.store.evidence import Summary, class_table, interval_text
from runner.store.run_dir import RunDir
from runner.system.files import finite
from runner.system.terminal import plain_table, printable


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    is_folds = is_sweep(options.run)
    if is_folds and (options.data or options.split != "val"):
        raise ConfigError(
            f"{options.run} is a sweep, which is scored out of fold. For other data, name one of its runs."
        )
    if not is_folds:
        RunDir(options.run).read()  # A wrong path need not wait for torch.
    with row_file(options.samples, "--samples") if options.samples else nullcontext() as sink:
        from runner.inference.evaluate import save, score, score_folds
        from runner.inference.load import Stored
        from runner.inference.samples.gathering import Gathering
        from runner.stats.console import logging_to_console
        from runner.stats.named_arrays import arrays_text

        stored = Stored(options.run, options.overrides, options.best, code=options.code)
        gathering = Gathering(sink, options.samples)
        if is_folds:
            with logging_to_console(to_stderr=True):
                runs = fold_runs(options.run)
            folds = [replace(stored, directory=run, code=code_for_job(run, options.code)) for run in runs]
            result = score_folds(folds, gathering)
        else:
            result = score(stored, options.data, options.split, gathering)
        summaries = gathering.summaries()
    words = [printable(f"Scored {result.subject}: {result.samples} samples."), *filter(None, map(_findings, summaries))]
    words += filter(None, [arrays_text(result.arrays, result.array_classes)])
    print("\n".join(words), file=sys.stderr)
    with logging_to_console(to_stderr=True):
        save(stored, result, summaries)
    print(json.dumps(finite(result.metrics) | {"samples": result.samples}))
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = stored_run_parser("eval", __doc__)
    parser.add_argument("overrides", nargs="*", help="config overrides, such as data.root=other or trainer.device=cpu")
    parser.add_argument("--split", choices=("train", "val", "test"), default="val", help="default: val")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="score all of this file or folder in place of the run's data"
    )
    parser.add_argument(
        "--samples",
        type=Path,
        metavar="FILE",
        help="write a row for each sample, as .csv, .parquet or .jsonl; RUN may then be a sweep over folds",
    )
    return parser.parse_intermixed_args(arguments)


def _findings(summary: Summary) -> str:
    lines = [plain_table(*class_table(summary))] if summary["classes"] else []
    lines += [printable(interval_text(summary["interval"]))] if summary["interval"] else []
    if summary["suspects"] is not None:
        lines.append(f"{summary['suspects']:,} labels are probably wrong. --samples marks them in its column suspect.")
    return "\n".join([f"{summary['split']}:", *lines] if lines and "/" in summary["split"] else lines)
