"""From a record of prompt and answer, or of chat messages, to messages."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from runner.errors import ConfigError

ANSWER = "assistant"
_ROLES = ("system", "user", ANSWER, "tool")


class Message(TypedDict):
    role: str
    content: str


def conversation(place: str, record: object, prompt: str | Sequence[str], answer: str | None) -> list[Message]:
    """`prompt` and `answer` name the fields. With no `answer`, it is what comes before the last answer."""
    fields = [prompt] if isinstance(prompt, str) else list(prompt)
    if not isinstance(record, Mapping):
        raise ConfigError(f'{place}: a record must be an object, with "{fields[0]}" or "messages".')
    if record.get("messages") is not None:
        messages = _messages(place, record["messages"])
        if answer is None:
            return messages[:-1] if messages[-1]["role"] == ANSWER else messages
        if not any(message["role"] == ANSWER for message in messages):
            raise ConfigError(f'{place}: no message has the role "{ANSWER}", so there is nothing to learn. Remove it.')
        return messages
    # Of several fields, the later ones may be left out, as Alpaca's "input" is.
    given = [fields[0], *(field for field in fields[1:] if record.get(field) is not None)]
    parts = [_field(place, record, field, "data.prompt") for field in given]
    asked: list[Message] = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if answer is None:
        return asked
    if not (answered := _field(place, record, answer, "data.answer")).strip():
        raise ConfigError(f'{place}: "{answer}" is empty. Fill it in, or remove the record.')
    return [*asked, {"role": ANSWER, "content": answered}]


def checked_text(place: str, value: object) -> str:
    """A whole number counts as its digits. Other numbers have lost their spelling."""
    if type(value) is not int and not isinstance(value, str):
        raise ConfigError(f"{place} is {'null' if value is None else f'a {type(value).__name__}'}. It must be text.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        half = str(value)[error.start]  # type: ignore[attr-defined]
        raise ConfigError(
            f"{place} has an invalid Unicode character (a lone surrogate), {half!a}. Remove it."
        ) from None


def _field(place: str, record: Mapping[str, object], name: str, key: str) -> str:
    if name not in record:
        raise ConfigError(
            f'{place} has no field "{name}", and no "messages". Its fields: {", ".join(map(str, record)) or "none"}. '
            f"Name the right one with {key}."
        )
    return checked_text(f'{place}: "{name}"', record[name])


def _messages(place: str, given: object) -> list[Message]:
    if not (isinstance(given, list) and given):
        raise ConfigError(f'{place}: "messages" must be a list of objects with "role" and "content".')
    messages: list[Message] = []
    for number, entry in enumerate(given, 1):
        where = f"{place}, message {number}"
        if not (isinstance(entry, Mapping) and {"role", "content"} <= entry.keys()):
            raise ConfigError(f'{where} needs a "role" and a "content".')
        if entry["role"] not in _ROLES:
            raise ConfigError(f"{where}: the role {entry['role']!r} is none of {', '.join(_ROLES)}.")
        if entry.get("tool_calls"):
            raise ConfigError(f'{where} has "tool_calls", which are not read. Write them into its "content".')
        messages.append({"role": entry["role"], "content": checked_text(f'{where}: "content"', entry["content"])})
    if messages[0]["role"] == ANSWER:
        raise ConfigError(f"{place}: the first message is an answer. Put its prompt before it.")
    return messages
