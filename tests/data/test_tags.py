import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score

import runner
from runner.data.images.folder import ImageFolder
from runner.data.tables.table import Table
from runner.data.text.text_table import TextTable
from runner.errors import ConfigError
from tests.support.language import save_bert
from tests.support.runs import record

TRUE = np.array([[1, 0], [0, 1], [1, 1], [0, 0]] * 5)
QUICK = ["loader.batch_size=4", "loader.num_workers=0", "trainer.device=cpu", "trainer.epochs=1", "logger=none"]
IMAGES = [*QUICK, "data=image_folder", "data.root=leaves", "data.labels=t.csv", "data.size=4"]


@pytest.fixture(autouse=True)
def leaves(workspace):
    Path("leaves").mkdir()
    for index, (red, green) in enumerate(TRUE.tolist()):
        Image.new("RGB", (4, 4), (200 * red, 200 * green, index)).save(f"leaves/{index:02}.png")


def write(header, cells):
    Path("t.csv").write_text(f"image,{header}\n" + "".join(f"{n:02}.png,{cells[n % 4]}\n" for n in range(20)))


@pytest.mark.parametrize(
    ("header", "cells", "column", "first"),
    [
        ("tags", ["rust", "scab", "scab  rust", ""], "tags", "rust"),
        ("tags", ["leaf rust", "scab", "leaf rust|scab", ""], "tags", "leaf rust"),
        ("tags", ["leaf rust", "scab", '"leaf rust, scab"', ""], "tags", "leaf rust"),
        ("tags", ["['leaf rust']", "['scab']", "\"['leaf rust', 'scab']\"", "[]"], "tags", "leaf rust"),
        ("rust,scab", ["1,0", "0.0,1.0", "TRUE,yes", "0,false"], ["rust", "scab"], "rust"),
    ],
)
def test_images_and_texts_get_their_classes(header, cells, column, first):
    write(header, cells)
    images = ImageFolder("leaves", "all", labels="t.csv", multilabel=True)
    texts = TextTable("t.csv", "all", "image", column, multilabel=True)
    assert images.classes == texts.classes == [first, "scab"]
    assert np.array_equal([y for _, y in images], TRUE) and np.array_equal([item["label"] for item in texts], TRUE)


def test_a_table_does_not_learn_from_its_target_columns():
    write("x,rust,scab", ["1.5,1,0", "2,0,1", "3,1,1", "4,0,0"])
    table = Table("t.csv", ["scab", "rust"], "all", drop=["image"])
    assert list(table.columns) == ["x"] and np.array_equal(table.targets, TRUE[:, ::-1])


def test_an_image_may_have_a_row_for_each_class():
    Path("t.csv").write_text("image,label\n00.png,leaf rust\n01.png,scab\n00.png,scab\n")
    images = ImageFolder("leaves", "all", labels="t.csv", multilabel=True)
    assert images.classes == ["leaf rust", "scab"] and np.array_equal(images.targets, [[1, 1], [0, 1]])


def test_bad_cells_are_named_and_changed_ones_are_noticed():
    write("rust,scab", ["1,0", "0,", "1,1", "0,0"])
    with pytest.raises(ConfigError, match='row 3, column "scab": "" is not 0 or 1'):
        ImageFolder("leaves", "all", labels="t.csv", multilabel=True)
    write("tags", ["rust", "scab", "rust scab", ""])
    with pytest.raises(ConfigError, match=r'row 3.*training has no class "scab"'):
        ImageFolder("leaves", "all", ["rust"], labels="t.csv", multilabel=True)
    before = ImageFolder("leaves", "train", labels="t.csv", multilabel=True).content_digests()
    write("tags", ["scab", "rust", "rust scab", ""])
    assert ImageFolder("leaves", "train", labels="t.csv", multilabel=True).content_digests().items != before.items


@pytest.mark.parametrize("other", ["RUST", "rust."])
def test_two_spellings_of_a_tag_are_pointed_out(caplog, other):
    write("tags", ["rust", "scab", f"{other} scab", ""])
    ImageFolder("leaves", "train", labels="t.csv", multilabel=True)
    assert f'"{other}"' in caplog.text and "spell them alike" in caplog.text


def test_a_run_scores_as_scikit_learn_does(train, cli):
    write("rust,scab", ["1,0", "0,1", "1,1", "0,0"])
    train("data.label_column=[rust,scab]", base=IMAGES, code=2)
    assert "task=multilabel" in train.result.err
    run = train("task=multilabel", base=IMAGES)
    val = ImageFolder("leaves", "val", size=4, labels="t.csv", multilabel=True)
    images, true = torch.utils.data.default_collate(list(val))
    logits = runner.load(run).model(images).detach()
    found = record(run)["metrics"]
    assert len(val) == 4 and found["val/micro_f1"] == pytest.approx(f1_score(true, logits > 0, average="micro"))
    assert found["val/loss"] == pytest.approx(float(torch.nn.BCEWithLogitsLoss()(logits, true)), abs=1e-5)
    Path("more.csv").write_text("image,scab,rust\n00.png,0,1\n01.png,1,0\n02.png,1,1\n")
    logits = runner.load(run).model(torch.stack([val.pipeline(Path(f"leaves/0{n}.png")) for n in range(3)])).detach()
    loss = float(torch.nn.BCEWithLogitsLoss()(logits, torch.tensor(TRUE[:3]).float()))
    assert cli("eval", run, "--data", "more.csv").json()["val/loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["csv", "text_table"])
def test_rows_train_under_folds_and_predict(train, cli, data):
    write("text,tags", ["good,rust", "bad,scab", "very good,rust scab", "film,"])
    if data == "text_table":
        save_bert()
    own = ["data.drop=[image]"] if data == "csv" else ["model=huggingface", "model.name=bert", "data.context=16"]
    options = [f"data={data}", "data.path=t.csv", "data.target=tags", "data.folds=2", "data.fold=0", *own]
    run = train("task=multilabel", "task.threshold=0.001", *options, base=QUICK)
    rows = map(json.loads, cli("predict", run, "t.csv", "--json").out.splitlines())
    assert {row["class"] for row in rows} == {"rust", "scab"}
