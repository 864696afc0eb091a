"""`.mirror` in the directory of a run or a sweep: where its mirror is, and the proof that it may write there."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner.system.files import write_json

NOTE = ".mirror"
RECORD = "mirror.json"  # at the mirror
DOWNLOADED = "@"  # in the token of a download


@dataclass
class Note:
    key: str | None = None  # the value of `checkpoint.mirror` that `url` stands for
    url: str | None = None
    tokens: list[str] = field(default_factory=list)  # The mirror has one of these, unless another has taken it over.

    @property
    def is_download(self) -> bool:
        """Whether the directory was fetched from a mirror."""
        return any(DOWNLOADED in token for token in self.tokens)

    @classmethod
    def read(cls, directory: Path) -> "Note":
        try:
            return cls(**json.loads((directory / NOTE).read_bytes()))
        except (OSError, ValueError, TypeError):  # Without its tokens, a directory overwrites nothing.
            return cls()

    def write(self, directory: Path) -> None:
        write_json(directory / NOTE, asdict(self))
