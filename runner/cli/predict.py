"""Apply a run's model to new files, and write one CSV row for each result."""

import json
import os
from pathlib import Path

from runner.cli.arguments import stored_run_parser
from runner.errors import ConfigError
from runner.files import finite, write_text
from runner.report.spreadsheet import csv_text
from runner.run_dir import RunDir
from runner.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("predict", __doc__)
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, folders of images, or CSV files")
    parser.add_argument("--json", action="store_true", help="write JSON lines, not CSV")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.inputs if "=" in word and not os.path.exists(word)]
    paths = [Path(word).absolute() for word in options.inputs if word not in overrides]
    RunDir(options.run).read()
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
        if options.output and options.output.exists() and options.output.samefile(path):
            raise ConfigError(f"-o: {options.output} is one of the inputs. Choose another name.")
    if not paths:
        raise ConfigError("There is no INPUT among the arguments. Name a file or a folder.")
    from runner.inference.load import Stored
    from runner.inference.predict import predict

    rows = predict(Stored(options.run, overrides, options.best, code=options.code), paths)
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
