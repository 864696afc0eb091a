import shutil
from pathlib import Path

import pytest

from runner.data.images.folder import ImageFolder
from runner.errors import ConfigError
from tests.support.runs import assert_close, record, weights
from tests.support.samples import FOLDER, write_folder

LABELLED = [*FOLDER, "data.root=kaggle", "data.labels=kaggle/train.csv"]


def write_labels(path, ids, cell="{}", header="id,label"):
    rows = [f"{cell.format(number)},{'dark' if number < 20 else 'light'}" for number in ids]
    Path(path).write_text("\n".join([header, *rows] if header else rows))


@pytest.fixture(autouse=True)
def kaggle():
    """The images of photos/, with ids from 10. Those of test/ have the same ids, and are all light."""
    write_folder("photos")
    Path("kaggle/train").mkdir(parents=True), Path("kaggle/test").mkdir()
    for number, file in enumerate(sorted(Path("photos").glob("*/*")), 10):
        shutil.copy(file, f"kaggle/train/{number}.bmp")
    for number in (10, 11, 12):
        shutil.copy("photos/light/0.bmp", f"kaggle/test/{number}.bmp")
    write_labels("kaggle/train.csv", range(29, 9, -1))


@pytest.mark.parametrize("cell", ["{}", "{}.0", "{}.bmp", "train/{}.bmp", "train\\{}", "/input/kaggle/train/{}.bmp"])
def test_ids_names_and_paths_find_the_training_images(cell):
    write_labels("labels.csv", range(10, 30), cell)
    found = ImageFolder("kaggle", "all", labels="labels.csv")
    assert found.files == [Path(f"kaggle/train/{number}.bmp") for number in range(10, 30)]
    assert (found.classes, found.targets) == (["dark", "light"], [0] * 10 + [1] * 10)


def test_numbers_are_classes_in_the_order_of_their_values():
    Path("labels.csv").write_text("grade;note;id\n10;a;20\n2.0;b;21\n2;c;22\n")
    assert ImageFolder("kaggle", "all", labels="labels.csv", label_column="grade").classes == ["2", "10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n20,a\n99,b", 'row 3.*no image "99"'),
        ("id,label\n20,a\n21,", "row 3.*is empty"),
        ("id,label\n20,a\n20,b", "row 3.*in row 2"),
        ("\n", "is empty"),
        ("20,a\n21,b\n22,a", "header"),
        ("id,rust,scab\n20,0,1\n21,1,0", "data.label_column"),
        ("id,label\n10,a\n11,b", "both kaggle/train and kaggle/test"),
    ],
)
def test_unclear_labels_are_refused(text, message):
    Path("labels.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        ImageFolder("kaggle", "train", labels="labels.csv")


def test_labels_train_as_class_folders_do_and_serve_every_command(train, cli):
    run = train("sampler=balanced", base=LABELLED)
    assert_close(weights(run), weights(train("sampler=balanced", base=FOLDER)), 0)
    assert len(cli("predict", run, "kaggle/test").out.splitlines()) == 4
    shutil.copytree("kaggle", "moved")
    assert cli("eval", run, "--data", "moved").json() == record(run)["metrics"] | {"samples": 4}
    assert cli("eval", run, "--data", "photos").json()["samples"] == 4
    Path("kaggle/test.csv").write_text("id,label\n10,light\n11,light\n12,light\n")
    write_folder("one", 1)
    shutil.rmtree("one/dark"), shutil.copy("photos/light/0.bmp", "one/light/0.bmp")
    loss = cli("eval", run, "--data", "one").json()["val/loss"]
    for other in (["--data", "kaggle/test.csv"], ["data.labels=test.csv"]):
        found = cli("eval", run, *other).json()
        assert (found["samples"], found["val/loss"]) == (3, pytest.approx(loss, abs=1e-5))
    text = Path("kaggle/train.csv").read_text()
    Path("kaggle/train.csv").write_text(text.replace("10,dark", "10,light").replace("29,light", "29,dark"))
    assert "changed" in cli("resume", run, "trainer.epochs=4", code=2).err


def test_folds_of_labelled_images_follow_a_move(train, cli):
    run = train("data.folds=4", "data.fold=1", base=LABELLED)
    shutil.move("kaggle", "moved")
    assert cli("eval", run, "--data", "moved").json() == record(run)["metrics"] | {"samples": 5}


def test_a_scripts_own_labels_key_stays_its_own(train):
    assert record(train("+data.labels=[a,b]", base=FOLDER))["facts"]["classes"] == ["dark", "light"]
