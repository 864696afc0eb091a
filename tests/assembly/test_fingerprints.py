import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from runner.assembly.data.fingerprints import DataCheck, fingerprint
from runner.config.resume import resume_spec
from runner.data.detection.voc import VOC
from runner.launch.start import start
from tests.support.boxes import voc_object, write_voc
from tests.support.runs import assert_same_run, callback, record
from tests.support.samples import FOLDER, TABLE, OwnGenerators, write_folder, write_table

STOP = callback("Trip", at=5)


def accept(run):
    return start(replace(resume_spec(str(run), record(run), []), accept_data=True))


def test_changed_targets_are_refused_and_a_moved_table_is_not(train, cli):
    write_table("rows.csv")
    whole, run = train(base=TABLE), train(STOP, base=TABLE, code=143)
    shutil.copy("rows.csv", "moved.csv")
    write_table("rows.csv", scale=1000)
    before = record(run)
    assert "--accept-data" in cli("resume", run, code=2).err and record(run) == before
    cli("resume", run, "data.path=moved.csv")
    assert_same_run(run, whole)


def test_swapped_class_folders_are_refused(train, cli):
    write_folder("photos")
    run = train(STOP, base=FOLDER, code=143)
    for old, new in (("dark", "x"), ("light", "dark"), ("x", "light")):
        Path("photos", old).rename(Path("photos", new))
    assert "data.train is not the data" in cli("resume", run, code=2).err


def test_an_accepted_count_moves_the_clock_and_keeps_the_encoding(train, cli, capsys):
    write_table("rows.csv")
    run = train(STOP, callback("Trip", "again", at=7), base=TABLE, code=143)
    columns = record(run)["facts"]["columns"]
    write_table("rows.csv", rows=15)
    assert accept(run) == 143
    assert "An epoch now has 3 steps and the run 9" in "".join(capsys.readouterr())
    data = record(run)["data"]
    assert DataCheck(data, step=5).bears_on("val/loss") and not DataCheck(data, step=7).bears_on("val/loss")
    cli("resume", run)
    after = record(run)
    assert (after["step"], after["facts"]["columns"], after["facts"]["train_samples"]) == (9, columns, 12)
    assert after["data"]["changes"] == [
        {"step": 5, "split": "train", "samples": [16, 12], "accepted": True},
        {"step": 5, "split": "val", "samples": [4, 3], "accepted": True},
    ]


def test_a_removed_image_can_be_accepted(train, cli):
    write_folder("photos")
    run = train(STOP, base=FOLDER, code=143)
    Path("photos/dark/3.bmp").unlink()
    assert "was 16 and is now 15" in cli("resume", run, code=2).err
    assert accept(run) == 0 and record(run)["facts"]["train_samples"] == 15


@pytest.mark.parametrize("shift", ["0", "1"])
def test_ones_own_data_warns_only_if_it_has_changed(train, cli, shift):
    Path("shift.txt").write_text("0")
    run = train(STOP, "data.noise=0.1", "data.train._target_=tests.support.samples.FromFile", code=143)
    Path("shift.txt").write_text(shift)
    result = cli("resume", run)
    assert ("data.train has changed" in result.out + result.err) == (shift == "1")


def test_reading_items_disturbs_no_generator_and_depends_on_none():
    found = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        expected = OwnGenerators(20, seed)[3][0]
        torch.manual_seed(seed)
        dataset = OwnGenerators(20, seed)
        found.append(fingerprint(dataset))
        assert torch.equal(dataset[3][0], expected)
    dataset.images += 1
    assert found[0] == found[1] != fingerprint(dataset)


def test_a_moved_box_changes_the_fingerprint_and_a_copy_does_not():
    write_voc("a", [voc_object("cat", (1, 1, 9, 9))])
    shutil.copytree("voc", "copy")
    before = fingerprint(VOC("voc", "train"))
    write_voc("a", [voc_object("cat", (2, 1, 9, 9))])
    assert fingerprint(VOC("copy", "train")) == before != fingerprint(VOC("voc", "train"))


@dataclass(slots=True)
class Slotted:
    value: object


def graph(value):
    return pytest.importorskip("torch_geometric.data").Data(x=value, edge_index=torch.zeros(2, 1, dtype=torch.long))


def mixed_graph(value):
    return pytest.importorskip("torch_geometric.data").HeteroData(paper={"x": value})


def sparse(value):
    return Slotted(torch.sparse_coo_tensor([[0], [5]], value[0, :1], (10**6, 10**6), check_invariants=True))


def linked(value):
    item = SimpleNamespace(words={"a", "b"}, file=Path(str(id(value))), by_object={object(): 1}, inner=Slotted([value]))
    item.me = item
    return item


@pytest.mark.parametrize("item", [graph, mixed_graph, sparse, Slotted, linked, lambda value: {float(value.sum())}])
def test_the_fingerprint_sees_inside_items_that_are_objects(item):
    same, again, scaled = ([item(torch.ones(3, 2) * n * scale) for n in range(5)] for scale in (1, 1, 2))
    assert fingerprint(same) == fingerprint(again) != fingerprint(scaled)
    assert fingerprint(same, deep=False) == fingerprint(scaled, deep=False)


def test_a_run_whose_fingerprints_see_no_objects_still_matches_its_data(train, cli):
    run = train(STOP, "data.train._target_=tests.support.generators.Jittered", code=143)
    stored = record(run)
    assert stored["data"].pop("deep")
    stored["data"]["splits"]["train"] |= dict.fromkeys(("items", "source"), "dbcf00f7d76b166f")  # as format 4 has it
    Path(run, "run.json").write_text(json.dumps(stored))
    cli("resume", run)
    assert record(run)["data"]["changes"] == [] and not record(run)["data"]["deep"]
