"""What runner has promised is still there, and what is public has been added to the promises."""

import pkgutil

import pytest

import runner
from tests.promised.surface import check_calls, command_flags, option_keys, public_names, read

ADD = "Run `python -m tests.promised.surface` to promise what is new."


def missing(wanted, found):
    return [(name, word) for name, words in wanted.items() for word in words if word not in found.get(name, ())]


def test_every_promised_name_imports_and_takes_its_promised_arguments():
    broken = []
    for path, promised in read("names").items():
        try:
            check_calls(pkgutil.resolve_name(path), promised)
        except (ImportError, AttributeError, TypeError) as error:
            broken.append(f"{path}: {error}")
    assert broken == []


def test_every_public_name_is_promised():
    assert public_names().keys() - read("names").keys() == set(), ADD


@pytest.mark.parametrize(("kind", "find"), [("options", option_keys), ("commands", command_flags)])
def test_the_keys_and_flags_are_the_promised_ones(kind, find):
    promised, found = read(kind), find()
    assert missing(promised, found) == []
    assert missing(found, promised) == [], ADD


@pytest.mark.parametrize(
    "now",
    [
        lambda b, a=0, *, c=0: 0,
        lambda a, *, c=0: 0,
        lambda a, b, *, c=0: 0,
        lambda a, b=0: 0,
        lambda a, b=0, *, c=0, d: 0,
    ],
    ids=["swapped", "lost an argument", "lost a default", "lost a keyword", "needs a new one"],
)
def test_the_check_of_arguments_sees_a_break(now):
    promised = ["a", "b=", "*", "c="]
    check_calls(lambda a, b=0, more=0, *, c=0, d=0: 0, promised)
    with pytest.raises(TypeError):
        check_calls(now, promised)


def test_the_version_flag_gives_runners_version(capsys):
    from runner.cli import main

    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"runner {runner.__version__}\n")
