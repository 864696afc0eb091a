"""From messages to tokens, the same way in training and in `predict`."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Literal, NamedTuple

from runner.data.text.conversations import ANSWER, Message
from runner.data.text.tokenizers import HuggingFace, Tokenizer
from runner.errors import ConfigError

Template = Literal["auto", "plain"]
_MARK = "\ufdd0"  # Unicode keeps it for programs' own use. It fences a special token that a message spells out.
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": ANSWER, "content": "b"}]


class Example(NamedTuple):
    tokens: list[int]
    scored: list[bool]

    def add(self, tokens: Sequence[int], scored: bool) -> None:
        self.tokens.extend(tokens)
        self.scored.extend([scored] * len(tokens))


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

    def examples(self, place: str, messages: list[Message]) -> list[Example]:
        example, asked = Example([], []), ""
        example.add(self._start, False)
        for message in messages:
            asked += f"### {message['role'].capitalize()}\n"
            if message["role"] == ANSWER:
                # Apart, so that no token spans the border: a prompt has the tokens that it will have in `predict`.
                prompt, answer = self.tokenizer.encode_many([asked, message["content"]])
                example.add(prompt, False)
                example.add([*answer, self.tokenizer.end], True)
                asked = ""
            else:
                asked += f"{message['content']}\n\n"
        return [example]

    def prompt(self, place: str, messages: list[Message]) -> list[int]:
        return self.examples(place, [*messages, {"role": ANSWER, "content": ""}])[0].tokens[:-1]


class Templated:
    """By the tokenizer's chat template. An answer is scored up to the special token that closes it."""

    def __init__(self, tokenizer: HuggingFace) -> None:
        self.tokenizer = tokenizer
        spelt = sorted(tokenizer.special.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spelt)))
        self.stops = {tokenizer.end, self.examples("data.template", _PROBE)[0].tokens[-1]}

    def examples(self, place: str, messages: list[Message]) -> list[Example]:
        """The examples of a conversation: one, or several if the template rewrites earlier turns."""
        examples = self._walk(place, messages)
        for example in examples:
            while not example.scored[-1]:
                del example.tokens[-1], example.scored[-1]
        return examples

    def prompt(self, place: str, messages: list[Message]) -> list[int]:
        return self._walk(place, [*messages, {"role": ANSWER, "content": ""}], is_open=True)[-1].tokens

    def _walk(self, place: str, messages: list[Message], is_open: bool = False) -> list[Example]:
        examples: list[Example] = []
        done = ""
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == ANSWER):
            asked = self._render(place, messages[:turn], True)
            if not (examples and asked.startswith(done)):
                examples, done = [*examples, Example([], [])], ""
            examples[-1].add(self._after(done, asked), False)
            if is_open and turn == len(messages) - 1:
                break
            done = self._render(place, messages[: turn + 1], False)
            if not done.startswith(asked):
                raise ConfigError(
                    f"{place}: the chat template writes a prompt differently once it has an answer, so the two cannot "
                    "be told apart. Set data.template=plain."
                )
            answer = self._after(asked, done)
            closed = max((n for n, token in enumerate(answer, 1) if token in self.tokenizer.special), default=0)
            examples[-1].add(answer[:closed] or [*answer, self.tokenizer.end], True)
            examples[-1].add(answer[closed:] if closed else [], False)
        return examples

    def _after(self, start: str, text: str) -> list[int]:
        """The tokens of `text` after its `start`. Where one would span the border, the rest is tokenised alone."""
        before, whole = self._encode(start), self._encode(text)
        return whole[len(before) :] if whole[: len(before)] == before else self._encode(text[len(start) :])

    def _encode(self, text: str) -> list[int]:
        tokens = []
        for number, part in enumerate(text.split(_MARK)):
            tokens += self.tokenizer.encode_many([part])[0] if number % 2 else self.tokenizer.encode_markup(part)
        return tokens

    def _render(self, place: str, messages: list[Message], asks: bool) -> str:
        fenced = [
            {"role": m["role"], "content": self._special.sub(rf"{_MARK}\g<0>{_MARK}", m["content"].replace(_MARK, ""))}
            for m in messages
        ]
        try:
            # Some templates write today's date, and a run must have the same tokens tomorrow.
            return str(
                self.tokenizer.own.apply_chat_template(
                    fenced, tokenize=False, add_generation_prompt=asks, strftime_now=_fixed_date
                )
            )
        except Exception as error:  # A template may raise whatever it likes.
            raise ConfigError(
                f"{place}: the chat template refuses these messages: {error}\nChange them, or set data.template=plain."
            ) from error


def chat_format(tokenizer: Tokenizer, template: Template) -> Plain | Templated:
    if template == "auto" and isinstance(tokenizer, HuggingFace) and tokenizer.own.chat_template:
        return Templated(tokenizer)
    return Plain(tokenizer)


def _fixed_date(form: str) -> str:
    return date(2025, 1, 1).strftime(form)
