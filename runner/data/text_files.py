"""From a file to text."""

import codecs
import logging
import unicodedata
from pathlib import Path

from runner.data.limits import check_file
from runner.errors import ConfigError, require

log = logging.getLogger(__name__)
_USUAL = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252"]


def read_text(path: Path, max_mib: int, encoding: str | None = None) -> str:
    """The file's text, with "\\n" for every line ending and one spelling for each accented letter."""
    check_file(path, max_mib, "a text file")
    data = path.read_bytes()
    try:
        text, encoding = (data.decode(encoding), encoding) if encoding else _detected(data)
    except (UnicodeError, LookupError) as error:
        raise ConfigError(f"data.encoding: cannot read {path} as {encoding}: {error}.") from error
    if text is None or "\0" in text:
        raise ConfigError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or set data.encoding."
        )
    if (name := codecs.lookup(encoding).name) not in ("utf-8", "utf-8-sig", "ascii"):
        log.info(f"{path} is read as {name}. If its letters come out wrong, set data.encoding.")
    if "\r" in text:  # Looking takes a small part of the time of replacing nothing.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return nfc(text.removeprefix("\ufeff"))


def nfc(text: str) -> str:
    """One spelling for each accented letter. macOS writes the accent as a character of its own."""
    return unicodedata.normalize("NFC", text)


def _detected(data: bytes) -> tuple[str | None, str]:
    best = require("charset_normalizer", "text").from_bytes(data, cp_isolation=_USUAL, threshold=1.0).best()
    return (None, "") if best is None else (str(best), best.encoding)
