import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import runner
from runner.errors import ConfigError
from runner.inference.generation import _Tokens
from runner.inference.texts import Text
from tests.support.language import (
    CAUSAL,
    CHAT,
    GPT,
    QUICK,
    by_length,
    negated,
    reviews,
    save_bert,
    save_gpt2,
    sums,
    write_lines,
)


def predicted(cli, *arguments):
    return list(map(json.loads, cli("predict", *arguments, "--json").out.splitlines()))


@pytest.fixture
def letters(train):
    Path("a.txt").write_text("abcde" * 100)
    return train("data=text", "data.path=a.txt", "data.context=4", "optimizer.lr=0.02", "trainer.epochs=8", base=GPT)


def test_characters_are_continued_beyond_the_context(letters, cli):
    Path("p.txt").write_text("ab\r\n\r\nd\r\n")
    Path("p.csv").write_text("id,start\n1,c\n")
    write_lines("p.jsonl", [{"prompt": "e"}])
    found = predicted(cli, letters, "p.txt", "p.jsonl", "--text", "abcdeab", "--max-new-tokens", 7)
    assert [(row.get("row"), row["prompt"], row["text"]) for row in found] == [
        (1, "ab", "cdeabcd"),
        (3, "d", "eabcdea"),
        (1, "e", "abcdeab"),
        (None, "abcdeab", "cdeabcd"),
    ]
    assert predicted(cli, letters, "p.csv", "--field", "start", "--max-new-tokens", 2)[0]["text"] == "de"
    assert "never seen, 'z'" in cli("predict", letters, "--text", "z", code=2).err
    assert "seed would be ignored" in cli("predict", letters, "--text", "a", "--seed", 1, code=2).err
    assert "max_new_tokens" in cli("predict", letters, "--text", "a", "--max-new-tokens", 0, code=2).err

    # A prompt's draws depend on the seed, and not on its company.
    result = runner.load(letters)

    def drawn(prompts, seed):
        return result.predict(prompts, temperature=5.0, seed=seed, max_new_tokens=20)[-1]["text"]

    assert drawn("ab", 1) == drawn(["c", "dea", "ab"], 1) != drawn("ab", 2)

    # A string is a prompt, unless it may be meant as a file.
    assert [row["prompt"] for row in result.predict("p.txt", max_new_tokens=1)] == ["ab", "d"]
    Path("abc").write_text("a")
    for doubtful, words in (("typo.txt", "does not exist"), ("abc", "a text, or the file"), (["a", "p.txt"], "text=")):
        with pytest.raises(ConfigError, match=words):
            result.predict(doubtful)
    assert result.predict(text="abc", max_new_tokens=1)[0]["text"] == "d"


def test_a_tuned_model_answers_and_stops(train, cli):
    write_lines("a.jsonl", [{"prompt": "a", "answer": "ké"}] * 10)
    run = train("data=instructions", "data.path=a.jsonl", "optimizer.lr=0.03", "trainer.epochs=30", base=GPT)
    write_lines("b.jsonl", [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "no"}]}])
    assert [(row["text"], row["stop"]) for row in predicted(cli, run, "b.jsonl", "--text", "a")] == [("ké", "end")] * 2


def test_a_corpus_model_writes_to_the_end_of_a_document(train, cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    write_lines("a.jsonl", [{"text": "wxyz"}] * 400)
    data = ["data=corpus", "+data.sources.a.files=a.jsonl", "data.context=8", "trainer.max_steps=40"]
    run = train(*data, "data.val=null", "data.val_share=0", "optimizer.lr=0.02", base=GPT)
    found = predicted(cli, run, "--text", "wx", "--text", "")
    assert [(row["text"], row["stop"]) for row in found] == [("yz", "end"), ("wxyz", "end")]


def test_greedy_text_is_that_of_transformers_generate(train):
    from transformers import AutoTokenizer

    save_gpt2(template=CHAT)
    result = runner.load(train(*sums(), "trainer.max_steps=1", base=CAUSAL))
    own = AutoTokenizer.from_pretrained("gpt2")
    prompt = own.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = result.model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert len(set(tokens.tolist())) > 3
    assert result.predict("hi", max_new_tokens=20)[0]["text"] == own.decode(tokens, skip_special_tokens=True)
    assert result.predict("hi", max_new_tokens=70)[0]["stop"] == "length"  # beyond its 64 positions


@pytest.mark.parametrize(("save", "name"), [(save_bert, "bert"), (save_gpt2, "gpt2")])
def test_a_text_is_classified_as_it_would_be_alone(train, cli, save, name):
    from transformers import AutoTokenizer

    save()
    run = train(f"model.name={name}", "optimizer.lr=0.01", base=reviews())
    texts, model = ["bad", "very very good", "good film"], runner.load(run).model
    Path("new.csv").write_text("text\n" + "\n".join(texts))
    Path("reviews.csv").unlink()
    own = AutoTokenizer.from_pretrained(name)
    for found in (predicted(cli, run, "new.csv"), runner.load(run).predict(texts)):
        for text, row in zip(texts, found, strict=True):
            probability, label = model(torch.tensor([own(text)["input_ids"]])).logits[0].softmax(0).max(0)
            assert (row["text"], row["class"]) == (text, ["down", "up"][label])
            assert row["probability"] == pytest.approx(probability.item(), abs=1e-5)
    assert "temperature is for" in cli("predict", run, "--text", "a", "--temperature", 1, code=2).err


def probabilities(model, batches):
    return pytest.approx([model(batch).softmax(1).max().item() for batch in batches])


def test_the_runs_collate_function_prepares_texts_and_cannot_reorder_them():
    items = [("a", 0), ("bcd", 1), ("ef", 0)]
    result = runner.train(*QUICK, "trainer.epochs=1", model=nn.EmbeddingBag(9, 2), train=items, collate=by_length)
    expected = probabilities(result.model, [by_length([item])[0] for item in items])
    assert [row["probability"] for row in result.predict(items)] == expected
    assert [row["probability"] for row in result.predict(text=["a", "bcd", "ef"])] == expected


def test_items_are_collated_and_one_tensor_is_a_batch_already():
    x = torch.arange(6.0).view(3, 2)
    items = list(zip(x, [0, 1, 0], strict=True))
    result = runner.train(*QUICK, "trainer.epochs=1", model=nn.Linear(2, 2), train=items, collate=negated)
    assert [row["probability"] for row in result.predict(list(x))] == probabilities(result.model, -x[:, None])
    assert [row["probability"] for row in result.predict(x)] == probabilities(result.model, x[:, None])


def test_a_collate_function_that_needs_real_targets_is_left_out_with_a_warning(capsys):
    def stacked(items):
        return torch.stack([x for x, _ in items]), torch.tensor([y.get("class") for _, y in items])

    x = torch.arange(6.0).view(3, 2)
    items = list(zip(x, [{"class": n} for n in (0, 1, 0)], strict=True))
    result = runner.train(*QUICK, "trainer.epochs=1", model=nn.Linear(2, 2), train=items, collate=stacked)
    assert [row["probability"] for row in result.predict(list(x))] == probabilities(result.model, x[:, None])
    assert "predict leaves out data.collate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("facts", "target", "is_pretrained", "starts"),
    [
        ({"bos": 2}, "runner.data.text.corpus.Corpus", False, True),
        ({}, "runner.data.text.corpus.Corpus", True, False),
        ({}, "own.Texts", True, True),
        ({}, "own.Texts", False, False),
        ({"bos": None}, "own.Texts", True, False),
    ],
)
def test_a_prompt_begins_with_the_start_token_that_the_model_knows(facts, target, is_pretrained, starts):
    save_bert()  # Its tokenizer puts the token 2 before a text.
    data = {"train": SimpleNamespace(node={"_target_": target, "tokenizer": "bert"})}
    components = SimpleNamespace(facts={"tokenizer": "bert", **facts}, blueprint=SimpleNamespace(data=data))
    assert _Tokens(components, is_pretrained).encode(Text({}, "", "good film")) == [2] * starts + [5, 8]
