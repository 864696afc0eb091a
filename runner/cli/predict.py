"""Apply a run's model to new files or texts, and write one CSV row for each result.

For a sweep, it is the mean over the repeats of its best setting.
"""

import json
from pathlib import Path

from runner.cli.arguments import check_suffix, overrides_among, stored_run_parser
from runner.cli.repeats import runs_named
from runner.errors import ConfigError
from runner.report.spreadsheet import csv_text
from runner.system.files import finite, write_text
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("predict", __doc__)
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="images or their folders, tables, or text files")
    parser.add_argument("--text", action="append", help="a prompt, or a text to classify; may be repeated")
    parser.add_argument("--field", metavar="NAME", help="the column or field that holds the texts; default: the run's")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the most tokens to generate; default: 100")
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="the sampling temperature; default: 0, which always takes the likeliest token",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the seed for sampling at a temperature above 0; default: 0"
    )
    parser.add_argument("--probabilities", action="store_true", help="add every class's probability, as p_<class>")
    parser.add_argument("--masks", type=Path, metavar="DIR", help="write each image's mask there, at its own size")
    parser.add_argument("--json", action="store_true", help="write JSON lines, not CSV")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the file to write; default: standard output")
    options = parser.parse_intermixed_args(arguments)
    advice = "predict writes CSV (.csv), or with --json it writes JSON lines (.jsonl or .json)."
    check_suffix(options.output, (".jsonl", ".json", ".ndjson") if options.json else (".csv",), advice)
    overrides = overrides_among(options.inputs)
    paths = [Path(word).absolute() for word in options.inputs if word not in overrides]
    runs = runs_named(options.run, options.code)
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
        if options.output and options.output.exists() and options.output.samefile(path):
            raise ConfigError(f"-o: {options.output} is one of the inputs. Choose another name.")
    if not (paths or options.text):
        raise ConfigError("There is no INPUT among the arguments. Name a file or a folder, or give --text.")
    from runner.inference.load import Stored
    from runner.inference.masks import Masks
    from runner.inference.predict import predict

    stored = [Stored(run, overrides, options.best, code=code) for run, code in runs]
    sampling = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "seed")}
    asked = {"probabilities": options.probabilities, "masks": options.masks and Masks(options.masks)}
    rows = predict(stored, paths or None, options.text, options.field, **asked, **sampling)
    if options.json:
        text = "".join(json.dumps(finite(row)) + "\n" for row in rows)
    else:
        columns = list(dict.fromkeys(name for row in rows for name in row))
        text = csv_text(columns, ([row.get(name) for name in columns] for row in rows))
    if options.output:
        write_text(options.output, text)
    else:
        print(printable(text), end="")
    return 0
