"""Which names say "secret", and keeping secrets out of text."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runner.errors import ConfigError, RunError

MASK = "***"
_SHORTEST = 6  # In free text, a shorter value would match what is no secret.
_ALWAYS = re.compile(r"\w*(password|passwd|passphrase|apikey|(auth|access|api|hf)token)s?|secrets?|credentials?")
_ABOUT = re.compile(
    r"file|path|dir|name|id|ids|url|uri|type|index|idx|len|length|size|dim|count|limit|budget|env|var|column|field"
    r"|pattern|level|mode|dropout|embedding|mixer|mixing|pooling|weight|loss|prob|ratio|rate"
)
_OF_TEXT = re.compile(
    r"eos|bos|eot|eod|pad|padding|unk|unknown|oov|sep|separator|cls|class|mask|start|end|stop|special|blank|per|next"
    r"|first|last|image|video|audio|text|placeholder|prefix|suffix|delimiter|max|min|num|reg|dist|sos|target|query"
)
_OF_DATA = re.compile(
    r"input|output|target|label|image|text|data|feature|sort|group|metric|monitor|loss|mask|cache|state|model|split"
    r"|column|index|primary|foreign|partition|public|prompt|batch|weight|weights|dict|id|x|y"
)
_OF_ACCESS = re.compile(
    r"api|access|private|licen[cs]e|auth|account|client|app|ssh|signing|encryption|service|subscription|master"
    r"|wandb|openai|anthropic|hf|aws|azure|kaggle|comet|neptune"
)
_ASSIGNED = re.compile(
    r"""(?<![\w-])([\w-]{3,80})["']?[ \t]*(?:: *str *=|[:=])[ \t]*(?=("[^"\n]+"|'[^'\n]+'|[^\s,}#]+))"""
)
_hidden: dict[str, str] = {}


def says_secret(name: str, from_environment: bool = False) -> bool:
    """Whether a variable's name, or a dotted key, is that of a secret.

    Most `*_key` in a config name a field of the data, so one counts only if it is known to, or is `from_environment`.
    """
    *parents, last = re.sub(r"(\.\d+)+$", "", name).split(".")
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower())
    if not words or _ABOUT.fullmatch(words[-1]):
        return False
    if any(map(_ALWAYS.fullmatch, words)) or {"secrets", "credentials"} & set(parents):
        return True
    for place, (before, word) in enumerate(zip(["", *words], words, strict=False), 1):
        if place == len(words) or from_environment:
            if word == "token" and not _OF_TEXT.fullmatch(before):
                return True
            owner = before or "".join(parents[-1:])
            if word == "key" and (_OF_ACCESS.fullmatch(owner) or (from_environment and not _OF_DATA.fullmatch(before))):
                return True
    return False


def written_secrets(text: str, quoted: bool) -> list[str]:
    """The values in `name: value` and `name = "value"` whose names say secret. `quoted`: only string literals."""
    if not re.search("token|key|pass|secret|credential", text.lower()):
        return []
    found = [value for name, value in _ASSIGNED.findall(text) if says_secret(name) and "${" not in value]
    if quoted:  # Not a marker such as "<pad>", a sentence, or the name of a variable.
        found = [value for value in found if re.fullmatch(r"""["'](?![A-Z_]+.$)[^\s<\[{]{8,}["']""", value)]
    return [value.strip("\"'") for value in found]


def redact(text: str, values: Mapping[str, str] | None = None) -> str:
    """`text` with a stand-in for each of `values`; by default, for those of the run that this process works on."""
    values = _hidden if values is None else values
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST:
            text = text.replace(value, values[value])
    return text


@contextmanager
def redacting(values: Mapping[str, str]) -> Iterator[None]:
    """Inside, `values` reach no line of the log and no message of ours."""
    global _hidden
    before, make = _hidden, logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        try:
            record.msg, record.args = redact(record.getMessage(), values), None
        except (TypeError, ValueError):  # A malformed call is for logging to report, not to raise.
            return record
        if record.exc_info:
            record.exc_text = redact(logging.Formatter().formatException(record.exc_info), values)
        return record

    if values:
        _hidden = {**before, **values}
        logging.setLogRecordFactory(make_redacted)
    try:
        yield
    except (ConfigError, RunError) as error:
        error.args = (redact(str(error)),)
        raise
    finally:
        if values:
            _hidden = before
            logging.setLogRecordFactory(make)
