"""A run's tags and note. They are in a file of their own, because a run that is going rewrites its run.json."""

import json
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ConfigError
from runner.system.files import write_json

TAGS_FILE = "tags.json"


@dataclass(frozen=True)
class Tags:
    names: tuple[str, ...] = ()
    note: str = ""


def read_tags(directory: str | Path) -> Tags:
    path = Path(directory, TAGS_FILE)
    advice = 'It should hold {"tags": ["name"], "note": "text"}. Correct it, or delete it.'
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return Tags()
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. {advice}") from error
    match {"tags": [], "note": ""} | content if isinstance(content, dict) else None:
        case {"tags": list(names), "note": str(note)} if all(isinstance(name, str) for name in names):
            return Tags(tuple(names), note)
    raise ConfigError(f"Cannot read {path}. {advice}")


def write_tags(directory: str | Path, tags: Tags) -> None:
    write_json(Path(directory, TAGS_FILE), {"tags": tags.names, "note": tags.note})
