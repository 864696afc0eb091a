import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import runner
from runner.data.detection.coco import COCO
from runner.inference.locations import pointed_at
from tests.support.parts import Blobs, Net
from tests.support.runs import ROOT, record
from tests.support.samples import FOLDER, QUICK, TABLE, Counting, write_folder, write_table


def forget_fingerprints(run):
    Path(run, "run.json").write_text(json.dumps({k: v for k, v in record(run).items() if k != "data"}))


def test_another_folder_is_scored_whole_and_the_result_is_saved(train, cli):
    write_folder("photos")
    run = train("trainer.epochs=25", "optimizer.lr=0.05", base=FOLDER)
    write_folder("other", seed=1)
    for index in range(3):
        Path(f"other/dark/{index}.bmp").rename(f"other/light/wrong{index}.bmp")
    for how in (["data.root=other"], ["--data", "other"]):
        found = cli("eval", run, *how).json()
        assert (found["samples"], found["val/accuracy"]) == (20, pytest.approx(17 / 20))
    saved = json.loads((run / "evaluations.jsonl").read_text().splitlines()[1])
    assert (saved["step"], saved["samples"], saved["metrics"]["val/accuracy"]) == (100, 20, found["val/accuracy"])
    assert (saved["data"]["path"], saved["data"]["part"]) == (str(Path("other").resolve()), "all")

    for split, each in (("train", 4), ("val", 3), ("test", 2)):
        write_folder(f"splits/{split}", each)
    assert cli("eval", run, "--data", "splits").json()["samples"] == 6
    found = cli("eval", run, "--data", "splits", "--split", "test").json()
    assert (found["samples"], found["test/accuracy"]) == (4, 1)
    assert "no test/" in cli("eval", run, "--split", "test", code=2).err


def test_a_training_folder_is_never_cut_and_passed_off_as_validation(train, cli):
    write_folder("photos/train")
    write_folder("photos/val", 2, seed=1)
    result = cli("eval", train(base=FOLDER), "--data", "photos/train")
    assert result.json()["samples"] == 20 and "training data" in result.err


@pytest.mark.parametrize("has_fingerprints", [True, False])
@pytest.mark.parametrize("kind", ["table", "folder"])
def test_own_data_keeps_its_split_wherever_it_has_moved(train, cli, kind, has_fingerprints):
    write_table("rows.csv")
    write_folder("photos")
    base, key, name = (TABLE, "path", "rows.csv") if kind == "table" else (FOLDER, "root", "photos")
    run = train("seed=3", base=base)
    if not has_fingerprints:
        forget_fingerprints(run)
    expected = pytest.approx(record(run)["metrics"] | {"samples": 4}, rel=1e-5)
    assert cli("eval", run, "seed=1").json() == expected
    assert "data.val_share" in cli("eval", run, "data.val_share=0.5", code=2).err
    shutil.move(name, "moved")
    for how in (f"data.{key}=moved", "--data=moved"):
        assert cli("eval", run, how).json() == expected


def test_another_table_is_scored_whole_and_an_edited_one_is_not_cut_again(train, cli):
    write_table("rows.csv")
    write_table("held.csv", 5, seed=1)
    write_table("other.csv", 13, seed=2)
    run, with_file = train(base=TABLE), train("data.val_path=held.csv", base=TABLE)
    for directory in (run, with_file):
        for how in ("data.path=other.csv", "data.val_path=other.csv", "--data=other.csv"):
            assert cli("eval", directory, how).json()["samples"] == 13
    shutil.copy("rows.csv", "moved.csv")
    assert cli("eval", with_file, "data.path=moved.csv").json()["samples"] == 5
    assert runner.load(run).evaluate("other.csv").items() <= cli("eval", run, "--data=other.csv").json().items()
    write_table("rows.csv", 21)
    assert "has changed since the run" in cli("eval", run, code=2).err


def test_another_text_is_scored_whole(train, cli):
    Path("a.txt").write_text("abc " * 100)
    Path("b.txt").write_text("cab " * 20 + "a")
    run = train(
        "data.path=a.txt",
        "data.context=8",
        "model.width=8",
        "model.depth=1",
        "trainer.max_steps=1",
        base=[*QUICK[1:], "data=text", "task=language_model", "model=gpt"],
    )
    assert [cli("eval", run, "--data", name).json()["samples"] for name in ("a.txt", "b.txt")] == [4, 10]


def test_voc_keeps_its_lists_and_is_scored_whole_without_them(cli):
    shutil.copytree(ROOT / "tests/stored/format_1/detector", ".", dirs_exist_ok=True)
    shutil.copytree("voc", "other")
    assert cli("eval", "run", "--data", "other").json()["samples"] == 2
    shutil.rmtree("other/ImageSets")
    assert cli("eval", "run", "--data", "other").json()["samples"] == 8


@pytest.mark.parametrize(
    ("file", "images"), [("annotations/x_test.json", "test"), ("x.json", "images"), ("x.json", ".")]
)
def test_a_coco_file_finds_its_images(file, images):
    for folder in (Path("new", file).parent, Path("new", images)):
        folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(Path("new", images, "a.png"))
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": []}
    Path("new", file).write_text(json.dumps(content))
    for path in (Path("new"), Path("new", file)):
        node = pointed_at({"_target_": "runner.data.detection.coco.COCO", "annotations": "val.json"}, path.absolute())
        assert len(COCO(node["root"], node["images"], node["annotations"])) == 1


def test_evidence_that_cannot_be_saved_is_a_warning(train, cli):
    run = train()
    (run / "evidence.json").unlink(missing_ok=True)
    (run / "evidence.json").mkdir()
    result = cli("eval", run)
    assert "not saved" in result.err and "evidence.json" in result.err
    assert json.loads((run / "evaluations.jsonl").read_text())["samples"] == result.json()["samples"]


def test_ones_own_test_split_and_a_result_that_cannot_be_saved(train, cli):
    run = train("data.test={_target_:tests.support.parts.Blobs,size:7,seed:2}")
    (run / "evaluations.jsonl").mkdir()  # Permissions would not stop root.
    result = cli("eval", run, "--split", "test")
    assert result.json()["test/loss"] == record(run)["metrics"]["test/loss"] and result.json()["samples"] == 7
    assert "not saved" in result.err
    assert "--data is for" in cli("eval", run, "--data", ".", code=2).err


def test_a_task_gets_the_state_that_belongs_to_the_weights():
    given = {"train": Blobs(8), "val": Blobs(4)}
    monitor = ["monitor.metric=val/steps", "monitor.mode=min"]
    trained = runner.train(*QUICK, *monitor, model=Net(), task=Counting(), directory="run", **given)
    logged = [row["val/steps"] for row in trained.history() if "val/steps" in row]
    assert 0 < logged[0] < logged[-1]
    for best, expected in ((False, logged[-1]), (True, logged[0])):
        result = runner.load("run", best, model=Net(), task=Counting(), **given)
        assert result.evaluate()["val/steps"] == result.predict(torch.zeros(1, 16))[0]["steps"] == expected
