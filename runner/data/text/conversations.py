"""From a record in any of the usual layouts (prompt and answer, Alpaca, ShareGPT, OpenAI's) to messages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runner.data.shards.kinds import parse_json
from runner.errors import ConfigError

ANSWER = "assistant"
Message = dict[str, object]  # "role" and "content", and whatever else a chat template may read
Tools = list[object] | None
_ROLES = ("system", "developer", "user", ANSWER, "tool", "ipython")
_SPEAKERS = {"human": "user", "observation": "tool", "function_response": "tool"}  # ShareGPT's names for roles
_SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), ANSWER)
_CHATS = ("messages", "conversations", "conversation")
# Where data.prompt and data.answer are left alone, the first of these that a record has. Later fields are optional.
_PROMPTS = (("prompt",), ("instruction", "input", "context"), ("question",), ("query",), ("problem",), ("input",))
_ANSWERS = ("answer", "completion", "output", "response")
_SYSTEMS = ("system", "system_prompt")


class Chat(NamedTuple):
    messages: list[Message]
    tools: Tools
    unused: list[str]  # fields with a value that were not read


@dataclass(frozen=True)
class Layout:
    """data.prompt, data.answer and data.extra_fields."""

    prompt: Sequence[str]
    answer: str = "answer"
    extra_fields: bool = True

    @property
    def prompts(self) -> Sequence[Sequence[str]]:
        return _PROMPTS if tuple(self.prompt) == _PROMPTS[0] else [self.prompt]

    @property
    def answers(self) -> Sequence[str]:
        return _ANSWERS if self.answer == _ANSWERS[0] else [self.answer]

    def leading_names(self) -> list[str]:
        """A table must have one of these columns."""
        return [*(fields[0] for fields in self.prompts), *_CHATS]

    def names(self) -> list[str]:
        prompts = (name for fields in self.prompts for name in fields)
        return [*prompts, *self.answers, *_CHATS, *_SYSTEMS, "history", "tools"]

    def read(self, place: str, record: Mapping[str, object], asks: bool = False) -> Chat:
        """With `asks`, it is what comes before the last answer, which the record need not have."""
        rest = {name: value for name, value in record.items() if is_filled(value)}
        has_pair = self.prompt[0] in rest and self.answer in rest
        if name := next((name for name in (_CHATS[:1] if has_pair else _CHATS) if name in rest), None):
            messages = _messages(place, name, rest.pop(name))
        else:
            messages = self._pair(place, record, rest, asks)
        if asks and messages[-1]["role"] == ANSWER:
            messages.pop()
        if not self.extra_fields:
            rest |= {name: value for message in messages for name, value in message.items() if is_filled(value)}
            messages = [{"role": message["role"], "content": text_of(message)} for message in messages]
        elif messages and messages[0]["role"] != "system" and (name := next((n for n in _SYSTEMS if n in rest), None)):
            messages.insert(0, {"role": "system", "content": checked_text(f'{place}: "{name}"', rest.pop(name))})
        if odd := [message["weight"] for message in messages if message.get("weight", 1) not in (0, 1)]:
            raise ConfigError(f'{place}: a message\'s "weight" is {odd[0]!r}. It must be 0 (not scored) or 1.')
        if messages and messages[0]["role"] == ANSWER:
            messages[0]["weight"] = 0  # A greeting has no prompt to be learnt from.
        if not (messages if asks else any(map(is_scored, messages))):
            raise ConfigError(
                f'{place}: no "{ANSWER}" message follows a prompt without "weight": 0, so there is nothing to '
                f"{'answer' if asks else 'learn'}. Remove the record."
            )
        tools = _list(place, "tools", rest.pop("tools")) if self.extra_fields and "tools" in rest else None
        return Chat(messages, tools or None, [name for name in rest if name not in ("role", "content")])

    def _pair(self, place: str, record: Mapping[str, object], rest: dict[str, object], asks: bool) -> list[Message]:
        """The messages of a prompt and its answer. The fields that it reads are taken out of `rest`."""
        first, *others = _choice(place, record, self.prompts, "data.prompt")
        if isinstance(record[first], list):
            messages = _messages(place, first, rest.pop(first, None))
            if messages[-1]["role"] == ANSWER and not any(name in rest for name in self.answers):
                return messages  # data.prompt names a whole chat.
            messages = [message | {"weight": 0} if is_scored(message) else message for message in messages]
        else:
            given = [first, *(name for name in others if name in rest)]
            parts = [checked_text(f'{place}: "{name}"', record[name]) for name in given]
            if not any(parts) and first != self.prompt[0]:
                raise ConfigError(f'{place} has no prompt: "{first}" is empty. Fill it in, or remove the record.')
            messages = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
            for name in given:
                rest.pop(name, None)
        if self.extra_fields and "history" in rest:
            messages[:0] = _history(place, rest.pop("history"))
        if asks:
            return messages
        (name,) = _choice(place, record, [[name] for name in self.answers], "data.answer")
        rest.pop(name, None)
        if isinstance(record[name], list):
            return messages + _messages(place, name, record[name])
        if not (answer := checked_text(f'{place}: "{name}"', record[name])).strip():
            raise EmptyAnswer(f'{place}: "{name}" is empty. Fill it in, or remove the record.')
        return [*messages, {"role": ANSWER, "content": answer}]


class EmptyAnswer(ConfigError):
    """Published files have a few."""


def is_filled(value: object) -> bool:
    return value not in (None, "", [], {})


def is_scored(message: Message) -> bool:
    return message["role"] == ANSWER and message.get("weight") != 0


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return "".join(part["text"] for part in content) if isinstance(content, list) else str(content)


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


def _choice(place: str, record: Mapping[str, object], choices: Sequence[Sequence[str]], key: str) -> Sequence[str]:
    """The first whose leading field is in the record."""
    if found := [names for names in choices if names[0] in record]:
        return found[0]
    raise ConfigError(
        f'{place} has no field "{choices[0][0]}", and no "messages". Its fields: {", ".join(record) or "none"}. '
        f"Name the right one with {key}."
    )


def _decoded(place: str, value: object) -> object:
    """A table's cell holds a list or an object as JSON, and so do the fields of some published files."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigError(f"{place} is a text that is not JSON ({error}). Write it as JSON.") from None


def _list(place: str, name: str, value: object) -> list[object]:
    if not isinstance(found := _decoded(f'{place}: "{name}"', value), list):
        raise ConfigError(f'{place}: "{name}" must be a list.')
    return found


def _history(place: str, given: object) -> Iterator[Message]:
    for number, turn in enumerate(_list(place, "history", given), 1):
        where = f'{place}: entry {number} of "history"'
        if isinstance(turn, Mapping):
            yield _message(where, turn)
        elif isinstance(turn, list) and len(turn) == 2:
            yield {"role": "user", "content": checked_text(where, turn[0])}
            yield {"role": ANSWER, "content": checked_text(where, turn[1])}
        else:
            raise ConfigError(f"{where} must be a pair of a prompt and its answer.")


def _messages(place: str, name: str, given: object) -> list[Message]:
    if not (given and (entries := _list(place, name, given))):
        raise ConfigError(f'{place}: "{name}" must be a list of objects with "role" and "content".')
    return [_message(f'{place}, message {number} of "{name}"', entry) for number, entry in enumerate(entries, 1)]


def _message(where: str, entry: object) -> Message:
    message: Message = {k: v for k, v in entry.items() if v is not None} if isinstance(entry, Mapping) else {}
    if "from" in message and "role" not in message:
        speaker = str(message.pop("from"))
        message |= {"role": _SPEAKERS.get(speaker, speaker), "content": message.pop("value", None)}
        if speaker == "function_call":
            calls = _decoded(f'{where}: "value"', message["content"])
            made = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
            message |= {"content": "", "tool_calls": made}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # Some templates take an empty list for a call.
    if "role" not in message or (message.get("content") is None and "tool_calls" not in message):
        raise ConfigError(f'{where} needs a "role" and a "content", or a "from" and a "value".')
    if message["role"] not in _ROLES:
        raise ConfigError(f"{where}: the role {message['role']!r} is none of {', '.join(_ROLES)}.")
    if isinstance(content := message.get("content"), list):
        message["content"] = [_part(f"{where}, part {number}", part) for number, part in enumerate(content, 1)]
    elif content is not None:
        message["content"] = checked_text(f'{where}: "content"', content)
    return message


def _part(where: str, part: object) -> dict[str, str]:
    fields = part if isinstance(part, Mapping) else {"text": part}
    if (kind := fields.get("type", "text")) not in ("text", "input_text", "output_text"):
        raise ConfigError(f"{where} has the type {kind!r}, and only text is read. Remove it, or the record.")
    return {"type": "text", "text": checked_text(f'{where}: "text"', fields.get("text"))}
