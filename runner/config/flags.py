"""Hydra's command-line flags. Its own parser cannot be built on Python 3.14."""

import argparse

from runner.system.version import VERSION


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-dir", "-cd", help="A folder with options of your own")
    parser.add_argument("--config-path", "-cp", help="A folder whose config.yaml is laid over the built-in config")
    parser.add_argument("--config-name", "-cn", help="Another name for that file")


def hydra_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="runner", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="Any key=value arguments, with dots for nested keys")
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
