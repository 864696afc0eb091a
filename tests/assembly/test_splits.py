import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import runner
from runner.data.detection.voc import VOC
from runner.data.folds import cut
from runner.data.images.folder import ImageFolder
from runner.data.tables.table import Table
from runner.errors import ConfigError
from runner.report.leaderboard import Leaderboard
from runner.report.runs import StoredRun
from tests.support.boxes import voc_object, write_voc
from tests.support.parts import Blobs, Net
from tests.support.runs import PARTS, TINY, assert_close, record, rows, weights
from tests.support.samples import write_folder

QUICK = ["trainer.epochs=1", "trainer.threads=1", "trainer.device=cpu", "logger=none", "loader.num_workers=0"]
A, B = (f"{{_target_:{PARTS}.Blobs,size:{size},seed:{seed}}}" for size, seed in ((21, 1), (30, 2)))
SETS = ["data.val=null", f"+data.val={{z:{A},b:{B}}}"]
TABLE = [*QUICK, "data=csv", "data.path=t.csv", "data.target=y", "task=regression"]
FOLDER = [*QUICK, "data=image_folder", "data.root=photos", "data.size=8"]


def seen(model, batch):
    """A task that writes down the samples of each validation."""
    inputs, numbers = batch
    if not (model.training or torch.is_grad_enabled()):  # Counting FLOPs is in eval mode too, but has gradients.
        with open("seen.txt", "a") as file:
            print(*numbers.tolist(), file=file)
    return runner.Output({"loss": model(inputs).square().mean()})


def numbered(split):
    return TensorDataset(torch.arange(23.0)[:, None], torch.arange(23.0) + 100 * (split == "val"))


def write_rows(path="t.csv", count=40):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("x", "y"), *((row * row, row) for row in range(count))])


def test_named_sets_score_as_each_would_alone(train, cli):
    both = train(*SETS, "lr_policy=plateau")
    first, second = train("lr_policy=plateau"), train("data.val.size=30", "data.val.seed=2", "lr_policy=plateau")
    found = record(both)
    assert found["monitor"] == {"metric": "val/z/accuracy", "mode": "max"}
    assert_close(weights(both), weights(first), 0)
    assert found["metrics"] == {
        key.replace("val/", f"val/{name}/"): value
        for name, run in (("z", first), ("b", second))
        for key, value in record(run)["metrics"].items()
    }
    assert cli("eval", both).json() == found["metrics"] | {"samples": 51}
    cli("export", both)
    assert "higher is better" in cli("compare", both, "--metric", "val/b/accuracy").out
    cli("report", both, "-o", "page.html")
    assert "val/b/loss" in Path("page.html").read_text().replace("\\u002f", "/")
    assert "first validation set" in cli("resume", both, "trainer.epochs=4", "data.val.z=null", code=2).err
    assert "data.val.b has changed" in "".join(
        vars(cli("resume", both, "trainer.epochs=4", "data.val.b.seed=3")).values()
    )
    assert record(both)["best"]["value"] == max(row["val/z/accuracy"] for row in rows(both, "val/z/accuracy"))


def test_any_named_set_can_be_monitored_and_each_is_limited_and_tried(train, cli):
    found = record(train(*SETS, "monitor.metric=val/b/loss", "trainer.val_batches=1"))
    assert (found["monitor"], found["samples"]) == ({"metric": "val/b/loss", "mode": "min"}, {"val": 24})
    assert "z, b" in cli("-m", *TINY, *SETS, "monitor.metric=val/c/loss", "seed=0,1", code=2).err
    wrong = train(*SETS, f"+data.val.c={{_target_:{__name__}.numbered,split:val}}", code=1)
    assert not (wrong / "metrics.jsonl").exists()


def test_named_sets_from_python():
    sets = {"z": Blobs(9, 1), "b": Blobs(7, 2)}
    result = runner.train(*QUICK, model=Net(), train=Blobs(20), val=sets, directory="run")
    assert result.evaluate() == result.metrics
    assert result.metrics["val/b/loss"] == result.evaluate(sets["b"])["val/loss"]
    assert runner.resume("run", "trainer.epochs=2", model=Net(), train=Blobs(20), val=sets).status == "finished"
    with pytest.raises(ConfigError, match="sets z, b"):
        runner.load("run", model=Net(), val=sets["z"])


def test_folds_validate_on_every_sample_once_and_are_one_row(cli):
    data = f"+data.train={{_target_:{__name__}.numbered,split:train}}"
    own = ["data.train=null", data, "~task", f"+task._target_={__name__}.seen", "~model"]
    own += ["+model={_target_:torch.nn.Linear,in_features:1,out_features:1}", "optimizer.lr=0.001"]
    for fold in range(5):
        cli(*QUICK, *own, "data.folds=5", f"data.fold={fold}", f"hydra.run.dir=sweep/{fold}")
    folds = set(Path("seen.txt").read_text().splitlines())  # The trial batch repeats its fold.
    assert sorted(float(number) for fold in folds for number in fold.split()) == list(range(23))
    (line,) = [line for line in cli("compare", "sweep").out.splitlines() if "sweep/" in line]
    assert line.split()[-3] == "5"
    assert "InMemory loader" in Path("sweep/0/train.log").read_text()


def test_a_fold_is_the_same_for_any_seed_and_eval_scores_it(train, cli):
    run, other = (train("data.folds=5", "data.fold=1", f"seed={seed}") for seed in (0, 1))
    assert record(run)["data"] == record(other)["data"]
    assert cli("eval", run).json() == record(run)["metrics"] | {"samples": 10}
    assert cli("eval", run, "data.val.size=7").json()["samples"] == 7
    cli("export", run)
    assert "data.fold" in cli("eval", run, "data.fold=2", code=2).err
    assert "data.fold" in cli("resume", run, "trainer.epochs=4", "data.fold=2", code=2).err
    cli("resume", run, "trainer.epochs=4")


def test_a_fold_key_of_ones_own_is_a_setting():
    for extra, version in (({"_own_": ["data.fold"]}, 2), ({}, 1)):
        common = {"format": version, "status": "finished", "metrics": {"loss": 1.0}, "overrides": []}
        runs = [StoredRun(str(n), common | {"config": {"data": {"fold": n}} | extra}) for n in (0, 1)]
        assert [row.config for row in Leaderboard(runs).rows] == [{"data.fold": 0}, {"data.fold": 1}]


def test_folds_are_stratified_and_the_rest_describes_its_own_samples():
    class Listed:
        classes, targets = ("a", "b", "c"), [0] * 20 + [1] * 10 + [2] * 5
        sample_weights, lengths = torch.arange(35.0), np.arange(35)

        def __len__(self):
            return 35

        def __getitem__(self, index):
            return index, self.targets[index]

    for fold in range(5):
        rest = cut(Listed(), 5, fold, "class")
        assert Counter(label for _, label in rest.held_out) == {0: 4, 1: 2, 2: 1}
        numbers, labels = map(list, zip(*rest, strict=True))
        assert (rest.targets, rest.sample_weights.tolist(), rest.lengths.tolist()) == (labels, numbers, numbers)
        assert rest.classes == Listed.classes


def test_the_fold_is_not_augmented():
    write_folder("photos")
    whole = ImageFolder("photos", "all", size=8, transforms=[lambda image: image.point(lambda _: 0)], min_crop_area=0.1)
    rest, plain = cut(whole, 2, 0, "class"), ImageFolder("photos", "all", size=8)
    assert not rest[0][0].any()
    for place, index in enumerate(rest.held_out.indices):
        assert torch.equal(rest.held_out[place][0], plain[index][0])
    for name in "ab":
        write_voc(name, [voc_object("cell", (1, 1, 9, 9))], Image.new("RGB", (40, 30)))
    rest = cut(VOC("voc", "train", flip=True), 2, 0, None)
    torch.manual_seed(0)
    assert [len({side[0][1]["boxes"][0, 0].item() for _ in range(20)}) for side in (rest, rest.held_out)] == [2, 1]


def test_an_image_folders_folds_cover_it_all_and_follow_a_move(train, cli):
    write_folder("photos")
    write_folder("others", each=3, seed=1)
    run = train("data.folds=4", "data.fold=0", "data.min_crop_area=0.2", base=FOLDER)
    assert (record(run)["facts"]["train_samples"], record(run)["samples"]) == (15, {"val": 5})
    shutil.move("photos", "moved")
    assert cli("eval", run, "--data", "moved").json() == record(run)["metrics"] | {"samples": 5}
    assert cli("eval", run, "data.root=others").json()["samples"] == 6


def test_an_image_folders_test_is_scored_if_it_has_the_classes(train, cli):
    for split, each in (("train", 4), ("val", 3), ("test", 2)):
        write_folder(f"photos/{split}", each=each, seed=each)
    run, without = train(base=FOLDER), train("data.score_test=false", base=FOLDER)
    assert (record(run)["samples"], record(without)["samples"]) == ({"val": 6, "test": 4}, {"val": 6})
    assert_close(weights(run), weights(without), 0)
    assert cli("eval", without, "--split", "test").json()["test/loss"] == record(run)["metrics"]["test/loss"]
    Path("photos/test/unknown").mkdir()
    assert record(train(base=FOLDER))["samples"] == {"val": 6}
    assert "is not scored" in train.result.out + train.result.err


def test_a_tables_statistics_come_from_outside_the_fold_and_the_test(train, cli):
    write_rows()
    run = train("data.folds=3", "data.fold=2", "data.test_share=0.25", "seed=5", base=TABLE)
    test, *folds = (
        Table("t.csv", "y", split, test_share=0.25, folds=3, fold=fold).tensors[1].int().tolist()
        for split, fold in (("test", 0), ("val", 0), ("val", 1), ("val", 2))
    )
    assert sorted([*test, *folds[0], *folds[1], *folds[2]]) == list(range(40)) and len(test) == 10
    assert record(run)["facts"]["columns"]["x"]["mean"] == pytest.approx(np.square(folds[0] + folds[1]).mean())
    shutil.copy("t.csv", "copy.csv")
    for split in ("val", "test"):
        for elsewhere in ([], ["--data", "copy.csv"]):
            found = cli("eval", run, "--split", split, *elsewhere).json()
            # model.safetensors has the targets' scale folded in, which rounds.
            assert found[f"{split}/mae"] == pytest.approx(record(run)["metrics"][f"{split}/mae"], rel=1e-5)
            assert found["samples"] == 10


def test_a_tables_test_set(train, cli):
    write_rows()
    write_rows("test.csv", 7)
    plain, with_file = train(base=TABLE), train("data.test_path=test.csv", base=TABLE)
    assert_close(weights(with_file), weights(plain), 0)
    expected = cli("eval", plain, "--data", "test.csv").json()["val/mae"]
    assert record(with_file)["metrics"]["test/mae"] == pytest.approx(expected, rel=1e-5)
    assert "data.test_share" in cli("eval", plain, "--split", "test", "data.test_share=0.1", code=2).err
    shared = record(train("data.test_share=0.1", base=TABLE))
    assert (shared["facts"]["train_samples"], shared["samples"]) == (28, {"val": 8, "test": 4})
    assert json.loads((plain / "evaluations.jsonl").read_text())["samples"] == 7


@pytest.mark.parametrize(
    ("base", "overrides", "words"),
    [
        (TINY, ["data.fold=1"], "data.folds=5"),
        (TINY, ["data.folds=3", "data.fold=3"], "from 0 to 2"),
        (TINY, ["data.folds=1", "data.fold=0"], "2 or more"),
        (TINY, ["data.folds=51", "data.fold=0"], "50 training samples"),
        (TINY, [*SETS, "data.folds=3", "data.fold=0"], "named sets"),
        (TINY, ["data.test_share=0.1"], "for tables"),
        (TABLE, ["data.test_share=0.1", "data.test_path=t.csv"], "Set one to null"),
        (TABLE, ["data.test_share=0.8"], "no rows to train on"),
        (TABLE, ["data.val_path=t.csv", "data.folds=3", "data.fold=0"], "data.test_path"),
    ],
)
def test_splits_that_cannot_be_made_are_refused(train, base, overrides, words):
    write_rows()
    train(*overrides, base=base, code=2)
    assert words in train.result.err
