"""`data=text_table` with the keys of tables, and its classifier in transformers."""

import json
from pathlib import Path

import pytest
import torch

import runner
from runner.data.splitting import Shares, split_indices
from runner.data.tables.table import Table
from runner.data.text.text_table import TextTable
from tests.support.language import reviews, save_bert, save_gpt2
from tests.support.runs import record

ONE_STEP = "model.name=bert", "trainer.max_steps=1"


def rows_of(dataset):
    return [dataset.origin(index)["row"] for index in range(len(dataset))]


def dated():
    lines = [f"film {n % 3},{'ab'[n % 2]},p{n // 4},2024-01-{n % 20 + 1:02}\n" for n in range(40)]
    Path("t.csv").write_text("text,label,who,day\n" + "".join(lines))


@pytest.mark.parametrize("keys", [{}, {"split_by": "day", "split_as": "time"}, {"split_by": "who"}])
def test_texts_are_split_as_other_tables_are(keys):
    dated()
    keys = keys | {"test_share": 0.2}
    sides = {split: rows_of(TextTable("t.csv", split, **keys)) for split in ("train", "val", "test")}
    assert sorted(row for side in sides.values() for row in side) == list(range(2, 42))
    for split in ["test"] if keys.get("split_by") == "who" else sides:  # The groups of texts are spread by class.
        assert sides[split] == rows_of(Table("t.csv", "label", split, "class", drop=["day"], **keys))


def test_a_split_without_the_newer_keys_is_what_it_was():
    dated()
    assert rows_of(TextTable("t.csv", "val", seed=3)) == (split_indices(40, 0.2, 3, "val") + 2).tolist()
    whole = TextTable("t.csv", "all", split_by="day")
    held = Shares("val", 0.2, seed=3).by_group(whole.groups, "", whole.targets)
    assert rows_of(TextTable("t.csv", "val", seed=3, split_by="day")) == (held + 2).tolist()


def test_a_table_without_a_header_is_trained_on_tested_and_predicted(train, cli):
    save_bert()
    Path("n.tsv").write_text("".join(f"{'ab'[n % 2]}\tgood, very, film {n}\n" for n in range(20)))
    keys = *ONE_STEP, "data.path=n.tsv", "data.target=1", "data.text=2"
    base = [key for key in reviews() if not key.startswith("data.path")]
    train(*keys, base=base, code=2)
    assert "set data.header=false" in train.result.err
    run = train(*keys, "data.header=false", "data.test_share=0.25", base=base)
    assert "is ignored" not in train.result.err + train.result.out
    assert record(run)["facts"]["train_samples"] == 11
    scored = cli("eval", run, "--split", "test").json()
    assert scored["samples"] == 5 and scored["test/loss"] == record(run)["metrics"]["test/loss"]
    assert cli("eval", run).json()["samples"] == 4
    assert [row["text"] for row in runner.load(run).predict("n.tsv")] == [f"good, very, film {n}" for n in range(20)]


@pytest.mark.slow
def test_folds_leave_out_the_test_set_and_refuse_time(train, cli):
    save_bert()
    reviews("other.csv", 7)
    folds = *ONE_STEP, "data.folds=3", "data.fold=0"
    for key, trained, tested in (("data.test_share=0.2", 16, 6), ("data.test_path=other.csv", 20, 7)):
        run = train(*folds, key, base=reviews())
        assert record(run)["facts"]["train_samples"] == trained
        assert cli("eval", run, "--split", "test").json()["samples"] == tested
    train(*folds, "data.split_by=day", "data.split_as=time", base=reviews(), code=2)
    assert "train on the future" in train.result.err


def test_a_stored_run_that_ignored_the_header_key_still_does(train, cli):
    save_bert()
    run = train(*ONE_STEP, base=reviews())
    stored = record(run)
    del stored["config"]["data"]["keep_groups"]
    stored["config"]["data"]["header"] = False
    (run / "run.json").write_text(json.dumps(stored))
    assert cli("eval", run).json()["val/loss"] == stored["metrics"]["val/loss"]


@pytest.mark.parametrize(
    ("model", "adapter"),
    [("gpt2", "none"), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("gpt2", "lora"), ("bert", "none")])],
)
def test_an_exported_classifier_gives_a_padded_batch_the_probabilities_of_predict(train, cli, model, adapter):
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    save_gpt2() if model == "gpt2" else save_bert()
    AutoTokenizer.from_pretrained(model, padding_side="left").save_pretrained(model)
    run = train(f"model.name={model}", f"adapter={adapter}", "trainer.max_steps=1", base=reviews())
    cli("export", run, "--huggingface", "-o", "out")
    texts = ["bad", "good film", "a<|end|> [SEP]", "very " * 30]
    options = {"config": AutoConfig.from_pretrained("out/model_config")} if adapter == "lora" else {}
    batch = AutoTokenizer.from_pretrained("out")(texts, padding=True, truncation=True, return_tensors="pt")
    found = AutoModelForSequenceClassification.from_pretrained("out", **options)(**batch).logits.softmax(1)
    rows = runner.load(run).predict(text=texts, probabilities=True)
    expected = torch.tensor([[row["p_down"], row["p_up"]] for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
