"""Columns' names: other spellings of them, and those that stand for an id."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|idx|nr|no|key)\.?$|^id[\W_]|^unnamed: 0$|^row$)|[a-z](Id|ID)$")
# What the rows of `eval --samples` have of their own; then also those of `predict` and `replay`.
SAMPLE_COLUMNS = ("index", "set", "group", "loss", "count", "label", "prediction", "fold", "suspect")
_OURS = re.compile("(?is)input|row|text|class|probability|value|prompt|stop|max_value|p_.*|" + "|".join(SAMPLE_COLUMNS))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def respelt(names: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """A file's `names`, with a `wanted` one in place of the only name that differs from it in letter case alone."""
    result, asked = list(names), dict.fromkeys(wanted)
    if not (absent := asked.keys() - {*names}):
        return result
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        if name not in asked:
            places.setdefault(folded(name), []).append(place)
    claims = Counter(map(folded, absent))
    for name in absent:
        if len(fitting := places.get(folded(name), [])) == claims[folded(name)] == 1:
            result[fitting[0]] = name
    return result


def id_names(names: Iterable[str], inputs: Collection[str] = ()) -> list[str]:
    """Those that are named like an id. A `store_id` among the model's `inputs` is a feature, but an `id` is both."""
    return [name for name in names if folded(name) == "id" or (name not in inputs and _is_id(name))]


def output_name(name: str, beside: Collection[str]) -> str:
    """The name of an id column in rows that have columns of runner's own, and the id columns `beside`."""
    output = name
    while _OURS.fullmatch(output) or (output != name and output in beside):
        output = f"table_{output}"
    return output


def _is_id(name: str) -> bool:
    return bool(ID_NAME.search(name)) or folded(name) in ("uid", "uuid", "guid", "identifier")
