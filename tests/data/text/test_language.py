import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import runner
from runner.data.text.chat import chat_format
from runner.data.text.instructions import Instructions
from runner.data.text.text_table import TextTable
from runner.data.text.tokenizers import load_tokenizer
from runner.errors import ConfigError
from tests.support.language import CAUSAL, CHAT, GPT, reviews, save_bert, save_gpt2, save_tokenizer, sums, write_lines
from tests.support.runs import assert_close, record, rows, weights


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def test_a_special_token_in_a_document_stays_text():
    save_tokenizer("t")
    for tokenizer in map(load_tokenizer, ("bytes", "t")):
        (tokens,) = tokenizer.encode_many(["é <|end|> ."])
        assert tokenizer.end not in tokens and tokenizer.decode(tokens) == "é <|end|> ."


def test_a_tokenizers_digest_is_of_its_content():
    save_tokenizer("a")
    save_tokenizer("c", merges=[("a", "b"), ("i", "s")])
    shutil.copytree("a", "b")
    load_tokenizer("b").encode_framed(["text"], 2)
    a, b, c = (load_tokenizer(name).digest for name in "abc")
    assert a == b != c


def test_a_folder_without_a_tokenizer_is_refused():
    save_gpt2()
    for file in Path("gpt2").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="cannot load a tokenizer"):
        load_tokenizer("gpt2")


def test_only_answers_and_their_end_tokens_are_scored():
    write_lines("a.jsonl", [{"messages": [{"role": "system", "content": "S"}, *chat("Q", "A", "R", "B")]}])
    tokens, following = Instructions("a.jsonl", "all")[0]
    first = b"### System\nS\n\n### User\nQ\n\n### Assistant\n"
    second = b"### User\nR\n\n### Assistant\n"
    assert tokens.tolist() == [*first, *b"A", 256, *second, *b"B"]
    assert following.tolist() == [-100] * (len(first) - 1) + [*b"A", 256] + [-100] * len(second) + [*b"B", 256]


def test_a_chat_has_the_tokens_of_its_template():
    own, messages = save_tokenizer("t", CHAT), chat("this", "is", "and", "that")
    write_lines("a.jsonl", [{"messages": messages}])
    tokens, following = Instructions("a.jsonl", "all", "t")[0]
    assert tokens.tolist() == own.apply_chat_template(messages, return_dict=False)[:-2]
    assert own.decode(following[following != -100]) == "is<|done|>that<|done|>"


@pytest.mark.parametrize("template", ["auto", "plain"])
def test_no_token_spans_the_border_and_none_comes_from_a_message(template):
    own = save_tokenizer("t", CHAT)
    form, messages = chat_format(load_tokenizer("t"), template), chat("a<|done|>", "\nb<|end|>")
    ((tokens, scored),), prompt = form.examples("", messages), form.prompt("", messages[:1])
    assert tokens[: len(prompt)] == prompt and scored == [False] * len(prompt) + [True] * (len(tokens) - len(prompt))
    assert own.decode(tokens[len(prompt) : -1], skip_special_tokens=True) == "\nb<|end|>"
    assert "a<|done|>" in own.decode(prompt, skip_special_tokens=True) and tokens[-1] in form.stops


def test_a_template_that_rewrites_earlier_answers_gives_an_example_for_each():
    own = save_tokenizer(
        "t", CHAT.replace("{{ m.content }}", "{{ '!' if loop.last and loop.index is even }}{{ m.content }}")
    )
    write_lines("a.jsonl", [{"messages": chat("a", "b", "c", "d")}])
    answers = [own.decode(following[following != -100]) for _, following in Instructions("a.jsonl", "all", "t")]
    assert answers == ["!b<|done|>", "!d<|done|>"]


def test_what_the_context_cuts_is_said_once(train):
    pairs = [("a", "b")] * 8 + [("a", "b" * 50), ("a" * 50, "b")]
    write_lines("a.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])
    train("data=instructions", "data.path=a.jsonl", "data.context=40", "trainer.epochs=1", base=GPT)
    said = train.result.out + train.result.err
    assert said.count("1 are truncated, and 1 are skipped") == 1 and "a.jsonl, line 10" in said
    whole = Instructions("a.jsonl", "all", context=40)
    assert whole.lengths.tolist() == [27] * 8 + [40] and 256 not in whole[8][1]


def test_several_fields_make_a_prompt():
    write_lines("a.jsonl", [{"do": "a", "on": "b", "out": 7}, {"do": "c", "on": "", "out": "d"}])
    texts = [bytes(x.tolist()) for x, _ in Instructions("a.jsonl", "all", prompt=["do", "on"], answer="out")]
    assert texts == [b"### User\na\n\nb\n\n### Assistant\n7", b"### User\nc\n\n### Assistant\nd"]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"prompt": "a", "reply": "b"}, "data.answer"),
        ({"prompt": "a", "answer": None}, "is null"),
        ({"prompt": "a", "answer": " "}, "is empty"),
        ({"prompt": "\ud83d", "answer": "b"}, "invalid Unicode character"),
        ({"messages": chat("a")}, "nothing to learn"),
        ({"messages": [{"role": "human", "content": "a"}]}, "'human' is none of"),
    ],
)
def test_a_bad_record_is_named_by_its_line(bad, words):
    write_lines("a.jsonl", [{"prompt": "a", "answer": "b"}, bad])
    with pytest.raises(ConfigError, match=f"a.jsonl, line 2.*{words}"):
        Instructions("a.jsonl", "all")


def test_the_loss_is_transformers_own_over_all_answer_tokens(train):
    model, data = save_gpt2(), sums()
    once = [*data, "model.dropout=0", "trainer.max_steps=1", "loader.batch_size=18", "optimizer=sgd"]
    whole, parts = (train(*once, f"trainer.accumulate={n}", base=CAUSAL) for n in (1, 5))
    total = count = 0
    for tokens, following in Instructions("sums.jsonl", "train", "gpt2", 64):
        labels, scored = F.pad(following, (1, 0), value=-100), int((following != -100).sum())
        total += model(torch.cat([tokens, following[-1:]])[None], labels=labels[None]).loss.item() * scored
        count += scored
    assert [rows(run, "loss")[0]["loss"] for run in (whole, parts)] == pytest.approx([total / count] * 2, abs=1e-5)
    assert_close(weights(parts), weights(whole))


def test_a_resume_gives_the_same_weights(train, cli):
    save_gpt2()
    base = [*CAUSAL, *sums(), "sampler=by_length", "loader.batch_size=4", "lr_policy=constant"]
    whole, broken = train("trainer.max_steps=6", base=base), train("trainer.max_steps=3", base=base)
    cli("resume", broken, "trainer.max_steps=6")
    assert_close(weights(broken), weights(whole), 0)


@pytest.mark.parametrize("kind", ["instructions", "table"])
def test_eval_keeps_the_runs_split_and_scores_other_files_whole(train, cli, kind):
    save_bert()
    write, suffix, held = (sums, "jsonl", 2) if kind == "instructions" else (reviews, "csv", 6)
    run = train(*write(f"own.{suffix}"), "trainer.epochs=1", base=GPT if write is sums else ["model.name=bert"])
    shutil.copy(f"own.{suffix}", f"moved.{suffix}")
    write(f"other.{suffix}", 7)

    def scored(*arguments):
        return json.loads(cli("eval", run, *arguments).out.splitlines()[-1])

    for same in ([], ["--data", f"moved.{suffix}"], ["seed=5"]):
        found = scored(*same)
        assert found["samples"] == held and found["val/loss"] == pytest.approx(record(run)["metrics"]["val/loss"])
    assert scored("--data", f"other.{suffix}")["samples"] == scored(f"data.path=other.{suffix}")["samples"] == 7


def test_folds_cover_all_texts_and_a_local_folder_is_found_from_the_runs_directory(train):
    save_bert()
    run = train("model.name=bert", "data.folds=3", "data.fold=0", "hydra.job.chdir=true", base=reviews())
    assert record(run)["facts"]["train_samples"] == 20
    assert runner.load(run).model.config.id2label == {0: "down", 1: "up"}


def test_a_long_text_keeps_its_special_tokens():
    save_bert()
    Path("a.csv").write_text("label;text\nb;very very good film\na;\nb;[SEP]\n")
    table = TextTable("a.csv", "all", tokenizer="bert", context=5)
    assert [item["input_ids"].tolist() for item in table] == [[2, 7, 7, 5, 3], [2, 3], [2, 1, 1, 1, 3]]
    assert (table.classes, table.targets.tolist(), table.lengths.tolist()) == (["a", "b"], [1, 0, 1], [5, 2, 5])
    Path("a.csv").write_text("label,text\nb,good\n,bad\na,film\n")
    with pytest.raises(ConfigError, match='row 3, column "label" has no class'):
        TextTable("a.csv", "all")
