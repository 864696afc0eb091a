"""Each recipe and each built-in task at a tiny size, and the checks that all of them pass on a device."""

import json
import math
import signal
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from tests.support import stand_in
from tests.support.boxes import write_rectangles
from tests.support.corpora import write_corpus
from tests.support.language import reviews, save_bert, save_gpt2, sums
from tests.support.runs import assert_same_run, callback, record, rows
from tests.support.samples import write_folder, write_table

aten = torch.ops.aten
QUIET = ["trainer.threads=1", "logger=none", "loader.num_workers=0", "launcher.nproc=1"]
SIX_STEPS = ["trainer.max_steps=6", "trainer.val_every_steps=3", "log.period=1", "log.window=1"]
MASKS = "transformers/masking_utils.py"
_PACKAGE = Path(runner.__file__).parent
_OF_THE_MACHINE = ("time", "eta", "mem", "mb_qsize", "tokens_per_s", "samples_per_s", "mfu", "run_seconds")


@dataclass
class Case:
    overrides: list[str]
    inputs: list[str] = field(default_factory=list)  # for `predict`
    dropout: list[str] = field(default_factory=list)  # left out where two devices are compared
    draws: bool = False  # It cannot train without random numbers, and a GPU has other ones than the CPU.

    def on(self, device):
        return [*self.overrides, *QUIET, *SIX_STEPS, f"trainer.device={device}"]


def fashion_files():
    """Forty images in the data set's own format."""
    rng = np.random.default_rng(0)
    Path("fashion").mkdir()
    for split in ("train", "t10k"):
        labels = np.arange(40) % 10
        images = rng.integers(100, size=(40, 28, 28)) + 15 * labels[:, None, None]
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, values.ndim]) + b"".join(size.to_bytes(4) for size in values.shape)
            Path(f"fashion/{split}-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    Image.fromarray(images[0].astype(np.uint8)).save("new.png")
    return [f"data.root={Path('fashion').absolute()}", "data.url=null", "loader.batch_size=8"]


def fashion_mnist(recipe="fashion_mnist"):
    sizes = ["model.channels=[4,4]", "model.hidden=8", "model.dropout=0"]
    return Case([f"experiment={recipe}", *fashion_files(), *sizes], ["new.png"], ["model.dropout=0.2"])


def bccd():
    write_rectangles(4, side=48, reach=20, box=(18, 22), empty=3)
    data = ["data.root=voc", "data.train_split=train", "data.val_split=val", "task.min_score=0", "optimizer.lr=1e-5"]
    model = ["model.pretrained=false", "model.min_size=48", "model.max_size=48", "model.anchor_sizes=[20]"]
    model += ["model.stages=1", "model.box_batch_size_per_image=8", "model.rpn_post_nms_top_n_test=3"]
    return Case(["experiment=bccd", *data, *model], ["voc/JPEGImages/0.png"], draws=True)


def finetune():
    """Its backbone thaws at step 4."""
    write_folder("photos")
    model = ["model.name=test_resnet", "model.pretrained=false", "optimizer.lr=1e-4"]
    data = ["data.root=photos", "data.size=48", "loader.batch_size=8"]
    return Case(["experiment=finetune", *model, *data], ["photos/dark"])


def lora():
    save_gpt2()
    overrides = ["experiment=lora", "model.name=gpt2", "model.dropout=0", *sums()]
    return Case(overrides, ["--text=2 + 2?", "--max-new-tokens=3"], ["adapter.dropout=0.2"])


def _gpt(*overrides):
    sizes = ["data.context=16", "model.width=16", "model.depth=1", "model.heads=2", "loader.batch_size=4"]
    return Case([*overrides, *sizes], ["--text=abc", "--max-new-tokens=3"], ["model.dropout=0.2"])


def pretrain():
    write_corpus(shards=1)
    sources = ["data.sources.low.files=low/*", "data.sources.up.files=up/*", "data.sources.up.field=body"]
    return _gpt("experiment=pretrain", *sources, "data.val_share=0.2", "+hydra.job.env_set.XDG_CACHE_HOME=cache")


def text():
    Path("a.txt").write_text("a cab, a bad cab. " * 40)
    return _gpt("experiment=text", "data.path=a.txt")


def table():
    write_table("rows.csv", rows=50, scale=100)
    overrides = ["experiment=table", "data.path=rows.csv", "data.target=y", "model.dropout=0", "loader.batch_size=8"]
    return Case(overrides, ["rows.csv"], ["model.dropout=0.2"])


def text_classification():
    save_bert()
    overrides = [*reviews(), "model.name=bert", "model.dropout=0", "loader.batch_size=8"]
    return Case(overrides, ["--text=very good film", "--text=bad"], ["model.dropout=0.2"])


RECIPES = {
    "bccd": bccd,
    "fashion_mnist": fashion_mnist,
    "fashion_mnist_best": lambda: fashion_mnist("fashion_mnist_best"),
    "finetune": finetune,
    "lora": lora,
    "pretrain": pretrain,
    "table": table,
    "text": text,
    "text_classification": text_classification,
}


def slow_but(names, *quick):
    """`names` as a test's parameters, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def is_real(device):
    return device != "fake"


def assert_agree(found, expected, device):
    """Lists of rows. The stand-in only sums in another order, while a GPU's convolutions keep three digits."""
    tolerance = 2e-2 if is_real(device) else 1e-4
    assert expected and len(found) == len(expected)
    for row, wanted in zip(found, expected, strict=True):
        assert row == {
            name: pytest.approx(value, rel=tolerance, abs=tolerance, nan_ok=True) if isinstance(value, float) else value
            for name, value in wanted.items()
        }


def assert_trained_alike(run, on_cpu, device, draws=False):
    assert record(run)["provenance"]["devices"][0].startswith(device)
    assert record(on_cpu)["provenance"]["devices"] == ["cpu"]

    def comparable(row):
        """Gradients are compared at equal weights only. They jump where rounding flips a ReLU or a maximum."""
        left_out = (*_OF_THE_MACHINE, *(("grad_norm", "grad_norm_max") if row["iter"] else ()))
        return {name: value for name, value in row.items() if name not in left_out}

    found, expected = (list(map(comparable, rows(directory, "iter"))) for directory in (run, on_cpu))
    if draws and is_real(device):
        assert list(map(list, found)) == list(map(list, expected))
        assert all(math.isfinite(row["loss"]) for row in found if "loss" in row)
    else:
        assert_agree(found, expected, device)


def predicted(cli, *arguments):
    return [json.loads(line) for line in cli("predict", *arguments, "--json").out.splitlines()]


def check_against_the_cpu(case, train, cli, device):
    """Train on both, then `eval` and `predict` the device's run on both. Returns that run."""
    run = train(base=case.on(device))
    # In the stand-in's memory format. Another one rounds otherwise, which on some CPUs flips a ReLU at the first step.
    assert_trained_alike(run, train("trainer.channels_last=false", base=case.on("cpu")), device, case.draws)
    scores = cli("eval", run).json()
    assert_agree([scores], [cli("eval", run, "trainer.device=cpu").json()], device)
    validated = {name: value for name, value in record(run)["metrics"].items() if name.startswith("val/")}
    assert_agree([{name: scores[name] for name in validated}], [validated], device)
    if case.inputs:
        on_cpu = predicted(cli, run, *case.inputs, "trainer.device=cpu")
        assert_agree(predicted(cli, run, *case.inputs), on_cpu, device)
    return run


def check_kill_and_resume(overrides, at, train, cli, spawn):
    """SIGKILL comes after `at` steps, one after a checkpoint. Returns the resumed run."""
    overrides = [*overrides, "trainer.deterministic=true", f"checkpoint.every_steps={at - 1}"]
    run = Path("killed").absolute()
    command = spawn(*overrides, callback("Trip", at=at, action="hang"), f"hydra.run.dir={run}")
    command.until(lambda: (run / f"tripped-{at}-0").exists() and (run / f"checkpoints/model_iter_{at - 1}.pt").exists())
    command.signal(signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    cli("resume", run)
    assert_same_run(run, train(base=overrides))
    return run


def _makes_cuda_wait(op, args, kwargs):
    """Where the stand-in counts nothing: a result whose size depends on values, and a blocking copy to the device."""
    kind = op.overloadpacket
    if kind is aten.copy_:
        return args[1].is_cpu != args[0].is_cpu and not (any(args[2:]) or kwargs.get("non_blocking"))
    if kind is aten.index:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return kind in (aten.masked_select, aten.bincount, aten._unique2, aten.unique_consecutive, aten.equal)


def _place():
    """The innermost line of runner or of transformers' masks that is running."""
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if path.match(MASKS):
            return MASKS
        if path.is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE)}:{line}"
    return "elsewhere"


def waits_in(overrides, train, waits):
    """By place, in a run that logs only its first and last step, and validates once."""
    module, found = stand_in.load(), Counter()
    run = module.run

    def counting(op, *args, **kwargs):
        before = waits.total()
        result = run(op, *args, **kwargs)
        if waits.total() > before:
            found[_place()] += 1
        # `to_device` blocks only on a device without streams, as the stand-in is.
        elif _makes_cuda_wait(op, args, kwargs) and not (place := _place()).startswith("system/devices.py"):
            found[place] += 1
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "run", counting)
        train("log.period=100", "trainer.val_every_steps=100", base=overrides)
    return found


def check_no_waits(overrides, train, waits, passes=1):
    """A model of transformers waits once in each pass, to see whether it can do without an attention mask."""
    few, many = (waits_in([*overrides, f"trainer.max_steps={steps}"], train, waits) for steps in (5, 25))
    assert many.pop(MASKS, 0) - few.pop(MASKS, 0) <= 20 * passes
    assert few, "not even the log lines were counted"
    # The first run may wait more, where it copies a constant that the process then keeps on the device.
    assert many <= few, f"20 more steps wait at {many - few}"
