"""From messages to tokens, the same way in training and in `predict`."""

import re
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from itertools import groupby
from typing import Literal, NamedTuple

from runner.data.text.conversations import ANSWER, Message, Tools, checked_text, is_scored, text_of
from runner.data.text.tokenizers import HuggingFace, Tokenizer
from runner.errors import ConfigError

Template = Literal["auto", "plain"]
_MARK = "\ufdd0"  # Unicode keeps it for programs' own use. It fences a special token that a message spells out.
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": ANSWER, "content": "b"}]
_STAND_IN = "\ufdd1"  # a content that shows where a template puts it. In the text of a list, Python escapes it.
# Some templates write today's date, and a run must have the same tokens tomorrow. transformers passes no function
# to a template, so this macro goes before it, and hides transformers' own `strftime_now`.
_DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjklmMprRSTuUVwWxXyYzZ"]
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace({code!r}, {date(2025, 1, 1).strftime(code)!r})" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)


class Example(NamedTuple):
    tokens: list[int]
    scored: list[bool]

    def add(self, tokens: Sequence[int], scored: bool) -> None:
        self.tokens.extend(tokens)
        self.scored.extend([scored] * len(tokens))

    def trimmed(self) -> "Example":
        """Up to its last scored token."""
        end = len(self.scored) - self.scored[::-1].index(True)
        return Example(self.tokens[:end], self.scored[:end])


class Plain:
    """Each message under a heading, such as "### User". An answer ends in the end token, any other in a blank line."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.stops = tokenizer, {tokenizer.end}
        first = tokenizer.encode_framed(["a"])[0][0]
        self._start = [first] if isinstance(tokenizer, HuggingFace) and first in tokenizer.special else []

    def as_jinja(self) -> str:
        """The same form as a chat template of transformers."""
        assert isinstance(self.tokenizer, HuggingFace)
        start, end = (repr(self.tokenizer.own.decode(tokens)) for tokens in (self._start, [self.tokenizer.end]))
        return (
            "{{ " + start + " }}{% for message in messages %}"
            "{{ '### ' + message.role.capitalize() + '\\n' + message.content }}"
            "{{ " + end + " if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
            "{{ '### Assistant\\n' if add_generation_prompt }}"
        )

    def identity(self) -> object:
        """All that decides the tokens of a chat."""
        return self.tokenizer.digest, self._start

    def examples(self, place: str, messages: list[Message], tools: Tools = None) -> list[Example]:
        example, asked = Example([], []), ""
        example.add(self._start, False)
        for message in messages:
            if "tool_calls" in message:
                raise ConfigError(
                    f'{place} has "tool_calls", which only a chat template can write. Use a tokenizer that has one, '
                    'with data.template=auto, or write the calls into "content".'
                )
            asked += f"### {str(message['role']).capitalize()}\n"
            if message["role"] == ANSWER:
                # Apart, so that no token spans the border: a prompt has the tokens that it will have in `predict`.
                prompt, answer = self.tokenizer.encode_many([asked, text_of(message)])
                example.add(prompt, False)
                example.add([*answer, self.tokenizer.end], is_scored(message))
                asked = ""
            else:
                asked += f"{text_of(message)}\n\n"
        return [example.trimmed()]

    def prompt(self, place: str, messages: list[Message], tools: Tools = None) -> list[int]:
        return self.examples(place, [*messages, {"role": ANSWER, "content": ""}])[0].tokens[:-1]


class Templated:
    """By the tokenizer's chat template. An answer is scored up to the special token that closes it."""

    def __init__(self, tokenizer: HuggingFace) -> None:
        self.tokenizer = tokenizer
        spelt = sorted(tokenizer.special.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spelt)))
        self._takes_text = self._takes_parts = True  # so that the trials get their contents as they are
        self._takes_text, self._takes_parts = map(self._writes, (_STAND_IN, _as_parts(_STAND_IN)))
        self.stops = {tokenizer.end, self.examples("data.template", _PROBE)[0].tokens[-1]}

    def identity(self) -> object:
        """All that decides the tokens of a chat."""
        own = self.tokenizer.own
        special = sorted(self.tokenizer.special.items()), sorted(own.special_tokens_map.items())
        return self.tokenizer.digest, own.chat_template, special, version("transformers")

    def examples(self, place: str, messages: list[Message], tools: Tools = None) -> list[Example]:
        """The examples of a conversation: one, or several if the template rewrites earlier turns."""
        return [example.trimmed() for example in self._walk(place, messages, tools)]

    def prompt(self, place: str, messages: list[Message], tools: Tools = None) -> list[int]:
        return self._walk(place, [*messages, {"role": ANSWER, "content": ""}], tools, is_open=True)[-1].tokens

    def _walk(self, place: str, messages: list[Message], tools: Tools, is_open: bool = False) -> list[Example]:
        examples: list[Example] = []
        done = ""
        for turn in (turn for turn, message in enumerate(messages) if is_scored(message)):
            is_asked = is_open and turn == len(messages) - 1
            asked = self._render(place, messages[:turn], tools, asks=True)
            whole = asked if is_asked else self._render(place, messages[: turn + 1], tools)
            if not (is_prefix := whole.startswith(asked)):
                asked = self._before_answer(place, messages[:turn], tools, whole)
            if not (examples and asked.startswith(done)):
                examples, done = [*examples, Example([], [])], ""
            prompt = self._after(done, asked)
            if is_prefix:
                answer = self._after(asked, whole)
            else:  # `asked` may end inside a token, as "<" begins both "<think>" and "</think>".
                both = self._after(done, whole)
                border = _shared(prompt, both)
                prompt, answer = both[:border], both[border:]
            examples[-1].add(prompt, False)
            if is_asked:
                break
            closed = max((n for n, token in enumerate(answer, 1) if token in self.tokenizer.special), default=0)
            examples[-1].add(answer[:closed] or [*answer, self.tokenizer.end], True)
            examples[-1].add(answer[closed:] if closed else [], False)
            done = whole
        return examples

    def _before_answer(self, place: str, earlier: list[Message], tools: Tools, whole: str) -> str:
        """What precedes the answer in `whole`, for a template that asks in other words, such as with "<think>"."""
        other = self._render(place, [*earlier, {"role": ANSWER, "content": _STAND_IN}], tools)
        if _STAND_IN not in other:
            raise ConfigError(f"{place}: the chat template does not write the answer. Set data.template=plain.")
        return whole[: _shared(whole, other[: other.rindex(_STAND_IN)])]

    def _after(self, start: str, text: str) -> list[int]:
        """The tokens of `text` after its `start`. Where one would span the border, the rest is tokenised alone."""
        before, whole = self._encode(start), self._encode(text)
        return whole[len(before) :] if whole[: len(before)] == before else self._encode(text[len(start) :])

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for number, part in enumerate(text.split(_MARK)):
            tokens += self.tokenizer.encode_many([part])[0] if number % 2 else self.tokenizer.encode_markup(part)
        return tokens

    def _writes(self, content: object) -> bool:
        """Whether the template writes the text of such a content, rather than nothing or the list that holds it."""
        try:
            text = self._render("", [message | {"content": content} for message in _PROBE], None)
        except ConfigError:
            return False
        return text.count(_STAND_IN) >= len(_PROBE) and f'"{_STAND_IN}"}}' not in text

    def _fenced(self, value: object) -> object:
        if isinstance(value, dict):
            return {self._fenced(name): self._fenced(each) for name, each in value.items()}
        if isinstance(value, str):
            return self._special.sub(rf"{_MARK}\g<0>{_MARK}", value.replace(_MARK, ""))
        return list(map(self._fenced, value)) if isinstance(value, list) else value

    def _render(self, place: str, messages: list[Message], tools: Tools, asks: bool = False) -> str:
        if not self._takes_parts:
            messages = [m | {"content": text_of(m)} if isinstance(m.get("content"), list) else m for m in messages]
        elif not self._takes_text:
            messages = [m | {"content": _as_parts(text_of(m))} for m in messages]
        own = self.tokenizer.own
        only_calls = any(message.get("tool_calls") and not text_of(message) for message in messages)
        if only_calls and "tool_calls" not in str(own.chat_template):
            raise ConfigError(
                f'{place} has a message with only "tool_calls", which this chat template cannot write, so the model '
                'would learn an empty answer.\nWrite the calls into "content". Or save the tokenizer to a folder, '
                "replace its chat_template.jinja, and give that folder as data.tokenizer."
            )
        try:
            template = own.get_chat_template(tools=tools)  # type: ignore[arg-type]
            text = own.apply_chat_template(
                self._fenced(messages),  # type: ignore[arg-type]
                tools=self._fenced(tools),  # type: ignore[arg-type]
                chat_template=_FIXED_DATE + template if "strftime_now" in template else template,
                tokenize=False,
                add_generation_prompt=asks,
            )
        except Exception as error:  # A template may raise whatever it likes.
            raise ConfigError(
                f"{place}: the chat template refuses these messages: {error}\nChange them, or set data.template=plain."
            ) from error
        return checked_text(place, text)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def chat_format(tokenizer: Tokenizer, template: Template) -> Plain | Templated:
    if template == "auto" and isinstance(tokenizer, HuggingFace) and tokenizer.own.chat_template:
        return Templated(tokenizer)
    return Plain(tokenizer)


def scored_runs(tokenizer: Tokenizer, tokens: list[int], following: list[int]) -> list[tuple[bool, int, str]]:
    """An item in runs of tokens, each with whether it is scored, its size and its text. A negative target is not."""
    tokens, scored = [*tokens, following[-1]], [False, *(token >= 0 for token in following)]
    runs, end, before = [], 0, ""
    for is_target, run in groupby(scored if scored[-1] else scored[:-1]):
        end += (size := len(list(run)))
        text = _spelt_out(tokenizer, tokens[:end])  # Decoded alone, a run may lose the space before its first word.
        runs.append((is_target, size, text[_shared(before, text) :]))
        before = text
    return runs


def _spelt_out(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """Their text, with the special tokens in it."""
    if isinstance(tokenizer, HuggingFace):
        return str(tokenizer.own.decode(tokens, clean_up_tokenization_spaces=False))
    runs = groupby(tokens, lambda token: token == tokenizer.end)
    return "".join("<end>" * len(list(run)) if is_end else tokenizer.decode(list(run)) for is_end, run in runs)
