"""Arguments that several commands share."""

import argparse
import os
import re
from pathlib import Path

from runner.errors import ConfigError
from runner.system.files import refuse_url
from runner.system.version import VERSION

# Suffixes that promise a format. Any other, such as .txt or the .1 of lr0.1, promises none.
_FORMATS = re.compile(
    r"\.(html?|csv|tsv|jsonl?|ndjson|xml|ya?ml|md|tex|ipynb|pdf|e?ps|svg|png|jpe?g|gif|bmp|tiff?|webp|mp4"
    r"|xlsx?|ods|docx?|pptx?|parquet|feather|arrow|h5|hdf5|np[yz]|pth?|pkl|safetensors|db|sqlite|zip|tar|gz|bz2|xz|zst)"
)


def check_suffix(output: Path | None, suitable: tuple[str, ...], advice: str) -> None:
    """Refuse a file name that promises another format than the one that would be written."""
    if output and (suffix := output.suffix.lower()) not in suitable and _FORMATS.fullmatch(suffix):
        raise ConfigError(f"-o: {output} would not be a {suffix} file. {advice}")


def overrides_among(words: list[str]) -> list[str]:
    """Of words that may also be paths. A file's name can have an = in it too."""
    return [word for word in words if "=" in word and not os.path.exists(word)]


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    def local_path(word: str) -> Path:
        refuse_url(f"runner {command}", word)
        return Path(word)

    parser = argparse.ArgumentParser(prog=f"runner {command}", description=description)
    parser.register("type", Path, local_path)
    return parser


def stored_run_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--best", action="store_true", help="use the best checkpoint, not the final weights")
    add_code_flags(parser)
    return parser


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_mutually_exclusive_group()
    for choice, text in (
        ("stored", "use the copy of your code that the run stored in code/; the default for a sweep"),
        ("current", "use your current code; the default for a single run"),
    ):
        flags.add_argument(f"--{choice}-code", dest="code", action="store_const", const=choice, help=text)


def ranking_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("dirs", metavar="DIR", nargs="+", help="runs, sweeps, or folders of them")
    parser.add_argument("--metric", help="the metric to rank by; default: monitor.metric")
    parser.add_argument(
        "--mode", choices=("min", "max"), help="whether a lower (min) or a higher (max) metric is better"
    )
    parser.add_argument("--best", action="store_true", help="rank by each run's best value, not its final one")
    return parser


def add_where(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        action="append",
        metavar="EXPR",
        help="only the runs of which this is true, such as 'optimizer.lr<0.01' or tag=best; may be repeated",
    )


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        nargs=1,
        default=[],
        help="A folder with your own config options, such as model/mine.yaml",
    )
    parser.add_argument("--config-path", "-cp", help="A folder whose config.yaml is laid over the built-in config")
    parser.add_argument("--config-name", "-cn", help="The name of the file in --config-path, if it is not config.yaml")


def hydra_parser() -> argparse.ArgumentParser:
    """The flags of a Hydra app. Hydra's own parser cannot be built on Python 3.14."""
    parser = argparse.ArgumentParser(prog="runner", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="Config overrides such as optimizer.lr=0.01 or model=cnn")
    add("--help", "-h", action="store_true", help="This help")
    add("--hydra-help", action="store_true", help="Hydra's help")
    add("--version", action="version", version=f"runner {VERSION}", help="Show runner's version")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config instead of running [job|hydra|all]")
    add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    add("--package", "-p", help="With --cfg, the part to show")
    add("--run", "-r", action="store_true", help="Run a job")
    add("--multirun", "-m", action="store_true", help="Run several jobs, with the configured launcher and sweeper")
    add("--shell-completion", "-sc", action="store_true", help='Tab completion: eval "$(runner -sc install=bash)"')
    add_config_flags(parser)
    add("--experimental-rerun", help="Refused: use `runner resume DIR`")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", nargs="?", const="all", choices=topics, help=f"Show what Hydra knows [{'|'.join(topics)}]")
    return parser
