"""Arguments that several commands share."""

import argparse


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"runner {command}", description=description)


def stored_run_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--best", action="store_true", help="use the best checkpoint, not the final weights")
    add_code_flags(parser)
    return parser


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_mutually_exclusive_group()
    for choice, text in (
        ("stored", "use the copy of your code in code/, as a sweep does by default"),
        ("current", "use your code as it is today, as one run does by default"),
    ):
        flags.add_argument(f"--{choice}-code", dest="code", action="store_const", const=choice, help=text)


def ranking_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("dirs", metavar="DIR", nargs="+", help="runs, sweeps, or folders of them")
    parser.add_argument("--metric", help="rank by this, not by monitor.metric")
    parser.add_argument("--mode", choices=("min", "max"), help="which end of the metric is better")
    parser.add_argument("--best", action="store_true", help="rank by each run's best value, not its final one")
    return parser
