import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from runner.data.folds import cut
from runner.data.groups import checked_groups, groups_of
from runner.data.splitting import Shares, fold_indices
from runner.data.tables.table import Table
from runner.data.text.instructions import Instructions
from runner.data.text.text_table import TextTable
from runner.errors import ConfigError
from tests.support.language import write_lines
from tests.support.runs import assert_same_run, callback, record, said
from tests.support.samples import write_folder, write_patients

QUIET = ["logger=none", "trainer.threads=1", "trainer.device=cpu"]
SCANS = [*QUIET, "data=image_folder", "data.root=scans", "data.labels=labels.csv", "data.label_column=diagnosis"]
SCANS += ["data.size=8", "model=mlp", "model.hidden=[64]", "optimizer=adam", "optimizer.lr=0.003", "trainer.epochs=1"]
SCANS += ["loader.batch_size=32"]
OWN = f"{{_target_:{__name__}.visits}}"


def visits(groups=None):
    dataset = TensorDataset(torch.arange(60.0)[:, None], torch.arange(60) // 3 % 2)
    dataset.groups = [f"p{n // 3}" for n in range(60)] if groups is None else groups
    return dataset


def as_before_groups(run, **data):
    """Make the run's record that of one from before data.keep_groups."""
    stored = json.loads((run / "run.json").read_text())
    del stored["config"]["data"]["keep_groups"]
    stored["config"]["data"] |= data
    (run / "run.json").write_text(json.dumps(stored))


@pytest.mark.slow
@pytest.mark.parametrize(
    "splits", [[[f"seed={n}"] for n in range(3)], [["data.folds=3", f"data.fold={n}"] for n in range(3)]]
)
def test_patients_with_random_labels_score_near_chance_only_when_split_by_patient(train, splits):
    write_patients("scans")

    def accuracy(*keys):
        return record(train(*keys, "trainer.epochs=12", base=SCANS))["metrics"]["val/accuracy"]

    grouped, leaking = np.mean([accuracy(*keys, "data.split_by=patient") for keys in splits]), accuracy(*splits[0])
    print(f"by patient {grouped:.3f}, by image {leaking:.3f}")
    assert abs(grouped - 0.5) < 0.15 and leaking > 0.85


def test_folds_keep_groups_whole_and_classes_as_even_as_scikit_learns():
    stratified = pytest.importorskip("sklearn.model_selection").StratifiedGroupKFold(5)
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(120), rng.integers(1, 12, 120))
    labels = np.where(rng.random(len(groups)) < 0.8, rng.choice(3, 120, p=[0.7, 0.2, 0.1])[groups], 0)
    folds = [Shares("val", folds=5, fold=fold).by_group(groups, "", labels) for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(len(groups)))
    assert sum(len(set(groups[fold])) for fold in folds) == 120

    def unevenness(folds):
        return (np.std([np.bincount(labels[fold], minlength=3) for fold in folds], 0) / np.bincount(labels)).mean()

    assert unevenness(folds) <= unevenness([val for _, val in stratified.split(labels, labels, groups)]) + 0.002


def test_a_held_out_share_of_groups_has_each_class_and_leaves_each_to_train_on():
    groups = np.arange(153) // 3
    labels = np.searchsorted([40, 50], groups, side="right")  # 40 groups, 10 groups and one
    sides = [Shares("val", 0.2, seed=seed).by_group(groups, "", labels) for seed in range(4)]
    assert all(np.bincount(labels[val], minlength=3).tolist() == [24, 6, 0] for val in sides)
    assert len(set(map(tuple, sides))) == 4
    assert sorted([*sides[0], *Shares("train", 0.2).by_group(groups, "", labels)]) == list(range(153))


def test_texts_and_instructions_are_split_by_their_groups():
    rows = [{"text": f"t{n}", "prompt": f"q{n}", "answer": "a", "label": "ab"[n % 2], "by": n // 4} for n in range(40)]
    write_lines("rows.jsonl", rows)
    for kind in (TextTable, Instructions):
        rest, val = (kind("rows.jsonl", split, val_share=0.2, split_by="by") for split in ("train", "val"))
        assert (len(rest), len(val)) == (32, 8) and not {*groups_of(rest)} & {*groups_of(val)}
        numbers = [int("".join(filter(str.isdigit, val.origin(index)["text"]))) for index in range(8)]
        assert [str(number // 4) for number in numbers] == groups_of(val).tolist()
        with pytest.raises(ConfigError, match="whom"):
            kind("rows.jsonl", "train", split_by="whom")


@pytest.mark.parametrize("by", [None, "who"])
def test_a_tables_folds_number_the_rows_that_the_test_share_leaves(by):
    pl.DataFrame({"who": [f"p{n % 12}" for n in range(60)], "x": range(60), "y": range(60)}).write_csv("t.csv")
    options = {"split_by": by, "folds": 3, "test_share": 0.25, "drop": ["who"]}
    rest = sorted({*range(60)} - {*Table("t.csv", "y", "test", **options).targets.tolist()})
    for fold in range(3):
        for table in (Table("t.csv", "y", split, fold=fold, **options) for split in ("train", "val")):
            assert [rest[index] for index in table.fold_indices] == table.targets.tolist()
            assert by is None or groups_of(table).tolist() == [f"p{int(y) % 12}" for y in table.targets]


def test_groups_of_ones_own_are_read_through_wrappers_or_refused():
    assert groups_of(Subset(ConcatDataset([visits(), visits()]), [3, 60])).tolist() == ["p1", "p0"]
    for groups, fault in ((["a", "b"], "2 values for 60"), ([None] * 60, "sample 0"), (len, "not a flat list")):
        assert groups_of(visits(groups)) is None
        with pytest.raises(ConfigError, match=f"{fault}.*data.keep_groups=false"):
            checked_groups("data.train", visits(groups))
    whole = visits(torch.arange(60) // 3)
    rest = cut(whole, 5, 0, "class", groups_of(whole))
    assert not {*groups_of(rest)} & {*groups_of(rest.held_out)} and rest.held_out.tensors[1].sum() == 6


def test_folds_of_ones_own_set_follow_its_groups_but_not_in_an_older_run(train, cli):
    own = [*QUIET, "~data.train", "~data.val", "~data.predict", f"+data.train={OWN}", "model.hidden=[4]"]
    own += ["trainer.epochs=1", "loader.batch_size=8", "data.folds=7", "data.fold=6"]
    assert record(train(base=own))["data"]["splits"]["val"]["samples"] == 6  # two whole groups
    old = train("data.keep_groups=false", base=own)
    assert record(old)["data"]["splits"]["val"]["samples"] == len(fold_indices(60, 7, 6, "val")) == 8
    as_before_groups(old)
    cli("resume", old, "trainer.epochs=2")
    assert "data.keep_groups" in cli("eval", old, "data.keep_groups=true", code=2).err
    train(f"+data.val={OWN}", "data.folds=null", "data.fold=null", base=own)
    assert "60 of its 60 samples are of groups that are also in the training set" in said(train.result)


def test_a_stored_run_that_ignored_split_by_keeps_its_split(train, cli):
    write_patients("scans", patients=10)
    whole, old = (
        train("trainer.epochs=3", base=SCANS),
        train("trainer.epochs=3", callback("Trip", at=1), base=SCANS, code=143),
    )
    as_before_groups(old, split_by="patient")
    cli("resume", old)
    assert_same_run(old, whole)
    cli("eval", old)
    assert json.loads((old / "evaluations.jsonl").read_text())["data"]["same_as_in_training"] is True
    cli("replay", old, "--step", 2)


def test_groups_that_cross_a_given_split_are_reported(train, cli):
    write_patients("scans/train", patients=6)
    Path("scans/val").mkdir()
    shutil.move("scans/train/2_0.bmp", "scans/val")
    shutil.move("scans/train/labels.csv", "scans")
    train("data.split_by=patient", base=SCANS)
    assert "1 of its 1 samples are of groups that are also in the training set, such as 'p2'" in said(train.result)
    for name, people in (("t.csv", range(10)), ("v.csv", range(8, 12))):
        pl.DataFrame({"who": [f"p{n}" for n in people], "x": [n**2 / 7 for n in people], "y": people}).write_csv(name)
    keys = ["experiment=table", "data.path=t.csv", "data.val_path=v.csv", "data.target=y", "data.split_by=who"]
    train(*keys, "trainer.epochs=1", base=QUIET)
    assert "data.val: 2 of its 4 samples are of groups" in said(train.result)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["data=digits"], "has no table"),
        (["data=image_folder", "data.root=photos"], "name that in data.labels"),
        ([*SCANS[3:6], "data.split_as=time"], "is for tables"),
        ([*SCANS[3:6], "data.keep_groups=false"], "would be ignored"),
    ],
)
def test_a_split_by_that_cannot_be_honoured_is_refused(train, keys, reason):
    write_folder("photos")
    write_patients("scans", patients=4)
    train(*keys, "data.split_by=patient", base=QUIET, code=2)
    assert reason in train.result.err
