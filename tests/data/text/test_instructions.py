import gzip
import json
import logging
from pathlib import Path

import pytest

from runner.assembly.data.reader_keys import with_reader_keys
from runner.data.text.chat import Plain, chat_format
from runner.data.text.conversations import Layout
from runner.data.text.instructions import Instructions
from runner.data.text.tokenizers import load_tokenizer
from runner.errors import ConfigError
from runner.inference.texts import read_texts
from tests.support.language import CHAT, GPT, save_tokenizer, write_lines

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "int"}}}]
WHOLE = (
    "{{ tools|tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{{ m.tool_calls|tojson if m.tool_calls }}<|done|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def sharegpt(**values):
    return [{"from": speaker, "value": value} for speaker, value in values.items()]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def read(record, tokenizer="bytes", **options):
    """The only example's tokens, and those of them that are scored."""
    write_lines("a.jsonl", [record])
    ((tokens, following),) = Instructions("a.jsonl", "all", tokenizer, **options)
    return [*tokens.tolist(), following[-1].item()], following[following != -100].tolist()


def text(tokens):
    return "".join("$" if token == 256 else chr(token) for token in tokens)


PAIR = "### User\nQ\n\n### Assistant\nA$"
LONG = "### System\nS\n\n### User\nP\n\n### Assistant\nB$" + PAIR


@pytest.mark.parametrize(
    ("record", "whole", "scored"),
    [
        ({"prompt": "Q", "completion": "A"}, PAIR, "A$"),
        ({"question": "Q", "answer": "A"}, PAIR, "A$"),
        ({"instruction": "Q", "input": "", "output": "A", "history": []}, PAIR, "A$"),
        ({"instruction": "Q", "input": "I", "output": "A"}, PAIR.replace("Q", "Q\n\nI"), "A$"),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["P", "B"]]}, LONG, "B$A$"),
        ({"conversations": sharegpt(system="S", human="P", gpt="B") + sharegpt(human="Q", gpt="A")}, LONG, "B$A$"),
        ({"messages": chat(parts("Q"), parts("", "A"))}, PAIR, "A$"),
        ({"system": "S", "prompt": chat("P", "B", "Q"), "completion": chat("", "A")[1:]}, LONG, "A$"),
        ({"system": "S", "messages": [*chat("P"), chat("", "B")[1] | {"weight": 0}, *chat("Q", "A")]}, LONG, "A$"),
        ({"messages": [*chat("Q", "A", "P"), chat("", "B")[1] | {"weight": 0}]}, PAIR, "A$"),
        ({"messages": chat("", "Hi", "Q", "A")[1:]}, "### Assistant\nHi$" + PAIR, "A$"),
    ],
)
def test_each_layout_is_read_with_no_key_for_training_and_for_predict(record, whole, scored, caplog):
    assert tuple(map(text, read(record))) == (whole, scored) and not caplog.text
    (asked,) = read_texts([Path("a.jsonl")], [], ["prompt"], None, Layout(["prompt"]))
    messages = chat(asked.content) if isinstance(asked.content, str) else asked.content
    prompt = text(Plain(load_tokenizer("bytes")).prompt("", messages))
    assert prompt.startswith(whole.removesuffix("A$")) and prompt.endswith("### Assistant\n")


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.csv", "a.tsv", "a.parquet"])
def test_each_kind_of_file_gives_the_same_example(name):
    import polars as pl

    records = [{"instruction": "Q, a, b, c, d;", "output": "007", "system": "S", "history": [["P", "B"]]}] * 2
    if ".json" in name:
        data = b"\xef\xbb\xbf" + json.dumps(records, indent=1).encode()
        Path(name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    elif name == "a.parquet":
        pl.DataFrame(records).write_parquet(name)
    else:
        cells = pl.DataFrame([record | {"history": json.dumps(record["history"])} for record in records])
        cells.rename(str.title).write_csv(name, separator="," if name == "a.csv" else "\t")
    whole = LONG.replace("Q", "Q, a, b, c, d;").replace("A$", "007")
    assert [text(tokens.tolist()) for tokens, _ in Instructions(name, "all")] == [whole] * 2
    asked = read_texts([Path(name)], [], ["prompt"], None, Layout(["prompt"]))
    assert [message["content"] for message in asked[1].content] == ["S", "P", "B", "Q, a, b, c, d;"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '[{"prompt": "a", "answer": "b"}, 3]', "record 2 is a int"),
        ("a.json", '[{"prompt": "a",\n]', "not JSON.*line 2"),
        ("a.json", "[" * 100_000, "not JSON"),
        ("a.json", '[{"instruction": null, "input": "a", "output": "b"}]', '"instruction" is null'),
        ("a.json", '[{"input": "", "output": "b"}]', "record 1 has no prompt"),
        ("a.json", "[]", "no records"),
        ("a.csv", "ask,reply\na,b\n", 'no column "prompt".*data.prompt'),
        ("a.csv", "prompt,answer\na,b\nc,\n", 'row 3: "answer" is empty'),
        ("a.txt", "a", "are read from"),
        ("a.jsonl", json.dumps({"messages": chat([{"type": "image"}], "b")}), "part 1 has the type 'image'"),
        ("a.jsonl", json.dumps({"messages": [m | {"weight": 0.5} for m in chat("a", "b")]}), '"weight" is 0.5'),
        ("a.jsonl", json.dumps({"messages": [m | {"weight": 0} for m in chat("a", "b")]}), "nothing to learn"),
        ("a.jsonl", json.dumps({"messages": [m | {"tool_calls": TOOLS} for m in chat("a", "b")]}), "only a chat"),
        ("a.jsonl", json.dumps({"prompt": "a", "answer": "b", "history": ["c"]}), 'entry 1 of "history"'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_place(name, content, words):
    Path(name).write_text(content)
    with pytest.raises(ConfigError, match=f"{name}.*{words}"):
        Instructions(name, "all")


def test_tools_calls_and_reasoning_reach_the_template(caplog):
    own, call = save_tokenizer("t", WHOLE), {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [*chat("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "A", "reasoning_content": "R"}]
    tokens, scored = read({"messages": messages, "tools": TOOLS}, "t")
    assert tokens == own.apply_chat_template(messages, tools=TOOLS, return_dict=False) and not caplog.text
    assert own.decode(scored) == json.dumps([call]) + "<|done|>RA<|done|>"
    turns = sharegpt(human="Q", function_call=json.dumps(call["function"]), observation="2", gpt="RA")
    assert read({"conversations": turns, "tools": json.dumps(TOOLS)}, "t") == (tokens, scored)
    (asked,) = read_texts([Path("a.jsonl")], [], ["prompt"], None, Layout(["prompt"]))
    assert chat_format(load_tokenizer("t"), "auto").prompt("", asked.content, asked.tools) == tokens[:-3]
    messages[-1]["reasoning_content"] = "<|done|>"
    assert read({"messages": messages}, "t")[1].count(tokens[-1]) == 2


def test_parts_are_joined_only_for_a_template_that_takes_text():
    listed = "{{ m.content if m.content is string else m.content|map(attribute='text')|join('+') }}"
    for folder, template, answer in (("a", CHAT, "xy"), ("b", CHAT.replace("{{ m.content }}", listed), "x+y")):
        own = save_tokenizer(folder, template)
        assert own.decode(read({"messages": chat("Q", parts("x", "y"))}, folder)[1]) == f"{answer}<|done|>"
    own = save_tokenizer("c", CHAT.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"))
    assert own.decode(read({"messages": chat("Q", "A")}, "c")[1]) == "A<|done|>"


def test_what_goes_unused_is_named_also_from_the_cache(caplog):
    save_tokenizer("t", CHAT.replace("m.content", "m.content.split('</think>')[-1]"))
    messages = [*chat("Q"), {"role": "assistant", "content": "<think>T</think>A", "reasoning_content": "R"}]
    for _ in range(2):
        caplog.clear()
        read({"messages": messages, "tools": TOOLS, "topic": "t", "empty": None}, "t")
        assert 'not used: "topic".' in caplog.text and 'out "<think>", "reasoning_content", "tools".' in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO, "runner"):
        read({"prompt": "Q", "answer": "A", "id": 1})
    assert [(line.levelname, '"id"' in line.message) for line in caplog.records] == [("INFO", True)]


def test_a_template_gets_a_fixed_date():
    own = save_tokenizer(
        "t", "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A %-d') }}{% endif %}" + CHAT
    )
    assert own.decode(read({"messages": chat("Q", "A")}, "t")[0]).startswith("\n01 Jan 2025, Wednesday 1<|turn|>")


@pytest.mark.parametrize("answer", ["A", "<b>", "<think>T</think>A"])
def test_a_template_that_opens_thinking_keeps_its_own_tokens(answer):
    own = save_tokenizer("t", CHAT.replace("assistant\n", "assistant\n<think>\n"))
    messages = chat("P", "B", "Q", answer)
    tokens, scored = read({"messages": messages}, "t")
    assert tokens == own.apply_chat_template(messages, return_dict=False)[:-1]
    assert own.decode(scored) == f"B<|done|>{answer}<|done|>"
    asked = own.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    assert chat_format(load_tokenizer("t"), "auto").prompt("", messages[:-1]) == asked


def test_tokens_are_cached_until_the_file_the_template_or_a_special_token_changes(monkeypatch, tmp_path):
    def entries():
        return len(list(tmp_path.glob("cache/runner/tokens/*/notes.json")))

    record, template = {"prompt": "Q", "answer": "A"}, "{{ bos_token }}" + CHAT
    own = save_tokenizer("t", template)
    first = read(record, "t")
    with monkeypatch.context() as patch:
        patch.setattr(Layout, "read", None)
        assert read(record, "t", context=100, seed=1) == first and entries() == 1
    own.bos_token = "<|turn|>"
    own.save_pretrained("u")
    assert read(record, "u")[0] == [own.bos_token_id, *first[0]]
    save_tokenizer("v", "!" + template)
    assert own.decode(read(record, "v")[0]) == "!" + own.decode(first[0])
    assert own.decode(read(record | {"answer": "B"}, "t")[1]) == "B<|done|>" and entries() == 4


def test_a_stored_run_keeps_the_tokens_it_had_without_the_extra_fields(caplog):
    node = with_reader_keys({"data": {}}, {"_target_": "runner.data.text.instructions.Instructions"})
    del node["_target_"]
    assert text(read({"prompt": "Q", "answer": "A", "system": "S", "history": [["P", "B"]]}, **node)[0]) == PAIR
    assert text(read({"messages": [m | {"weight": 0} for m in chat("Q", "A")]}, **node)[1]) == "A$"
    assert '"history", "system"' in caplog.text and '"weight"' in caplog.text


def test_plan_shows_an_example_with_its_scored_tokens(cli):
    write_lines("a.jsonl", [{"prompt": "[red]Q\x1b[2J", "answer": "é"}] * 4)
    out = cli("plan", *GPT, "data=instructions", "data.path=a.jsonl", "loader.batch_size=2").out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    start = lines.index("no 35 ### User\\n")
    assert lines[start + 1 : start + 5] == ["[red]Q\\x1b[2J\\n", "\\n", "### Assistant\\n", "yes 3 é<end>"]


def test_a_rare_empty_answer_is_skipped_and_named(caplog):
    records = [{"instruction": f"Say {n}.", "input": "", "output": "" if n == 7 else str(n)} for n in range(150)]
    Path("alpaca.json").write_text(json.dumps(records))
    found = Instructions("alpaca.json", "all")
    assert len(found) == 149 and found.origin(7)["input"].endswith("record 9")
    assert "1 in all. One is record 8" in caplog.text


@pytest.mark.parametrize("content", [None, ""])
def test_a_call_that_the_template_cannot_write_is_refused(content):
    save_tokenizer("t", CHAT)
    call = {"role": "assistant", "content": content, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    with pytest.raises(ConfigError, match="would learn an empty answer"):
        read({"messages": [*chat("Q"), call]}, "t")
