"""Arguments that several commands share."""

import argparse


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"runner {command}", description=description)


def stored_run_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--best", action="store_true", help="use the best checkpoint, not the final weights")
    return parser


def ranking_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(command, description)
    parser.add_argument("dirs", metavar="DIR", nargs="+", help="runs, sweeps, or folders of them")
    parser.add_argument("--metric", help="rank by this, not by monitor.metric")
    parser.add_argument("--mode", choices=("min", "max"), help="which end of the metric is better")
    parser.add_argument("--best", action="store_true", help="rank by each run's best value, not its final one")
    return parser
