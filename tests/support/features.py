"""Every feature that the test of combinations draws from. A new feature adds one entry to FEATURES."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support import optimizers, shards
from tests.support.boxes import write_rectangles
from tests.support.corpora import write_corpus
from tests.support.cramped import CRAMPED
from tests.support.language import reviews, save_bert, save_gpt2, sums, write_lines
from tests.support.own_loss import on_bert
from tests.support.runs import HOOKS, PARTS, callback
from tests.support.samples import write_folder, write_patients

STEPS, THAW = 12, 6
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.03, "momentum": 0.9, "weight_decay": 1e-4}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "momentum": 0.5, "weight_decay": 0.01}),
}


@dataclass(frozen=True)
class Feature:
    """Lists are words with spaces between them. A tag is a feature's name, its group's, or one that it `gives`."""

    name: str
    overrides: str = ""
    percent: float = 10  # of the draws in which it is possible
    gives: str = ""
    needs: str = ""  # tags, all of earlier groups
    never: str = ""  # tags that it makes no sense with
    refused: dict[str, str] = field(default_factory=dict)  # tags that runner refuses it with, and words of the reason
    plain: bool = False  # `plain_weights` follows it, or it changes no weight
    files: Callable[[], object] | None = None  # writes what it reads into the working directory
    on_resume: str = ""  # overrides that must change no bit
    sweep: str = ""  # overrides of a sweep, whose jobs of full length must equal the single run


class Drawing:
    """A callback that counts its calls, and logs the count with draws from all three generators."""

    calls = 0

    def after_step(self, run):
        self.calls += 1
        run.log("drawn", self.calls + torch.rand(()).item() + np.random.rand() + random.random())

    after_validation = after_step

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def _table():
    rng = np.random.default_rng(0)
    lines = [
        f"{x:.3f},{'abc'[n % 3]},{2 * x + n % 3:.3f},{'pq'[int(x > 0)]}\n" for n, x in enumerate(rng.normal(size=60))
    ]
    Path("rows.csv").write_text("x,kind,y,sign\n" + "".join(lines))


def _masks():
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for index in range(35):
        values = rng.choice([0, 1, 2, 255], (2, 2)).repeat(4, 0).repeat(4, 1).astype(np.uint8)
        Image.fromarray((values[..., None] == range(3)).astype(np.uint8) * 255).save(f"set/images/{index}.bmp")
        Image.fromarray(values).save(f"set/masks/{index}.png")


def _tagged():
    rng = np.random.default_rng(0)
    Path("tagged").mkdir()
    for index in range(35):
        Image.fromarray(rng.integers(1000, 1400, (4, 4), dtype=np.uint16)).save(f"tagged/{index}.png")
    rows = "".join(f"{n}.png,{('a', 'b', 'a b', '', 'c a')[n % 5]}\n" for n in range(35))
    Path("tagged/tags.csv").write_text("image,tags\n" + rows)


def _boxes():
    write_rectangles(8, side=32, reach=16, box=(12, 14), empty=0)


def _node(target, arguments=""):
    return f"{{_target_:{target}{',' * bool(arguments)}{arguments}}}"


def _blobs(size, seed, noise=0):
    return _node(f"{PARTS}.Blobs", f"size:{size},seed:{seed},noise:{noise}")


def _net(train, val=_blobs(21, 1), options="dropout:0.2,batch_norm:true"):  # noqa: B008
    model = _node(f"{PARTS}.Net", options)
    return f"~model +model={model} ~data.train ~data.val ~data.predict +data.train={train} +data.val={val}"


def _stream(kind, arguments):
    return _net(_node(f"tests.support.streams.{kind}", arguments), _node("tests.support.streams.Plain", "size:17"))


def _relabelled(kind):
    return _net(*(_node("tests.support.targets.relabelled", f"kind:{kind},size:{size}") for size in (40, 15)))


def _optimizer(name, percent):
    options = " ".join(f"optimizer.{key}={value}" for key, value in OPTIMIZERS[name][1].items())
    return Feature(name, f"optimizer={name} {options}", percent, plain=True)


def _policy(name, more="", **rest):
    return Feature(name, f"lr_policy={name} {more}", 7, **rest)


_SHARDS = _node("runner.data.shards.Shards", f"decode:{shards.__name__}.decode,files:rows.jsonl")
_JITTERED = "tests.support.generators.Jittered"
_MLP = "model.hidden=[8] model.dropout=0.1 data=csv data.path=rows.csv"
_GPT = "task=language_model model=gpt model.width=8 model.depth=2 model.heads=1 model.dropout=0.1 data.context=8"
_SOURCES = "data.sources.low.files=low/* data.sources.up.files=up/* data.sources.up.field=body"
_WEIGHTS = "data.sources.low.weight=2 data.sources.up.weight=1"
_TWO_UPDATES = "updates.first.params=weight updates.second.params=rest"
_OWN_TASK = _node("tests.support.targets.silent")
_LATE = f"{{early:{{regex:auto}},late:{{regex:auto,frozen:false,step:{THAW}}}}}"
_SLICES = dict.fromkeys(("accumulate", "fsdp"), "trainer.slices")

# A draw has at most one feature of each group, and one for certain where the percents add up to 100.
FEATURES = {
    "data": [
        Feature(
            "plain",
            f"{_net(_blobs(50, 0), options='')} loader.shuffle=false lr_policy=constant",
            20,
            "net blobs classes",
            plain=True,
        ),
        Feature("noisy", _net(_blobs(50, 0, noise=0.1)), 8, "net blobs classes images"),
        Feature(
            "own_generators", _net(_node(_JITTERED, "size:50"), _node(_JITTERED, "size:21")), 3, "net classes images"
        ),
        Feature("endless", _stream("Plain", "noise:0.1"), 4, "net stream classes images"),
        Feature("live", f"data.live=true {_net(_node('tests.support.live.Relabelled'))}", 3, "net classes images"),
        Feature(
            "no_data",
            _net(_node("runner.loader.no_data.NoData", "samples:12"))
            + " ~task +task._target_=tests.support.live.drawing",
            2,
            "net",
            refused={"sampler": "data=none", "folds": "data=none"},
        ),
        Feature("sized_stream", _stream("Sized", "size:50,noise:0.1"), 3, "net stream classes"),
        Feature("seeking_stream", _stream("Seeking", "size:41"), 3, "net stream classes"),
        Feature(
            "shards", _net(_SHARDS, _SHARDS), 4, "net classes", files=lambda: write_lines("rows.jsonl", shards.rows(40))
        ),
        Feature("multilabel", f"task=multilabel {_relabelled('hot')}", 4, "net tensors images"),
        Feature("ignored_labels", f"task.ignore_label=255 {_relabelled('void')}", 3, "net tensors images"),
        Feature(
            "image_folder",
            "data=image_folder data.root=photos data.size=4 model=cnn model.channels=[4] model.hidden=8 "
            "model.batch_norm=true model.dropout=0.1",
            6,
            "classes images",
            files=lambda: write_folder("photos", each=20),
        ),
        Feature(
            "groups",
            "data=image_folder data.root=scans data.labels=labels.csv data.split_by=patient data.size=4 model=cnn "
            "model.channels=[4] model.hidden=8",
            3,
            "classes images",
            files=lambda: write_patients("scans", patients=15, each=3, side=4),
        ),
        Feature("regression", f"task=regression {_MLP} data.target=y", 5, "table", files=_table),
        Feature("table_classes", f"{_MLP} data.target=sign", 5, "table classes", files=_table),
        Feature(
            "segmentation",
            "task=segmentation model=unet model.channels=[4,4] data=masks data.root=set data.size=8",
            4,
            "blocks",
            files=_masks,
        ),
        Feature(
            "detection",
            f"task=detection data=voc data.root=voc ~model loader.batch_size=3 "
            f"+model={_node('tests.support.stored.detector', 'num_classes:auto')}",
            2,
            "shapes",
            never="accumulate slices three_ranks half",
            files=_boxes,
        ),
        Feature(
            "characters",
            f"{_GPT} data=text data.path=a.txt",
            4,
            "blocks language",
            files=lambda: Path("a.txt").write_text("a cab, a bad cab. " * 30),
        ),
        Feature(
            "corpus",
            f"{_GPT} data=corpus data.val_share=0.2 {_SOURCES} {_WEIGHTS}",
            4,
            "blocks language",
            files=lambda: write_corpus(shards=1),
        ),
        Feature(
            "instructions",
            "task=language_model model=huggingface model.name=gpt2 data=instructions data.path=sums.jsonl "
            "data.context=64",
            4,
            "blocks language shapes huggingface",
            files=lambda: (save_gpt2(), sums(count=40)),
        ),
        Feature(
            "text_table",
            "model=huggingface model.name=bert data=text_table data.path=reviews.csv data.context=16",
            3,
            "blocks classes shapes huggingface",
            files=lambda: (save_bert(), reviews(count=40)),
        ),
        Feature("model_loss", " ".join(on_bert()), 2, "blocks shapes huggingface", never="by_length", files=save_bert),
        Feature(
            "tagged_scans",
            "task=multilabel data=image_folder data.root=tagged data.labels=tags.csv data.size=4 model=cnn "
            "model.channels=[4] model.hidden=8",
            3,
            files=_tagged,
        ),
    ],
    "lightning": [
        Feature(
            "lightning_module",
            "model._target_=tests.support.lightning_modules.LitNet",
            40,
            needs="noisy",
            never="loss out_of_memory",
            refused={"slices": "trainer.slices", "auto": "trainer.accumulate=auto", "metrics": "metrics"},
        )
    ],
    "ranks": [
        Feature("two_ranks", "launcher.nproc=2", 15, plain=True),
        Feature("three_ranks", "launcher.nproc=3", 4, plain=True),
    ],
    "parallel": [
        Feature("fsdp", "trainer.parallel=fsdp", 40, needs="ranks", plain=True),
        Feature("find_unused", "trainer.find_unused_parameters=true", needs="ranks", plain=True),
    ],
    "accumulate": [
        Feature("two_passes", "trainer.accumulate=2", 15, plain=True),
        Feature("five_passes", "trainer.accumulate=5", 6, refused={"three_ranks": "cannot be split"}, plain=True),
        Feature("auto", "trainer.accumulate=auto", 4, refused={"fsdp": "trainer.accumulate=auto"}, plain=True),
        Feature("out_of_memory", f"trainer.accumulate=auto {CRAMPED}", 12, needs="net", never="fsdp", plain=True),
    ],
    "slices": [
        Feature("slices", "trainer.slices=3", 12, refused=_SLICES, plain=True),
        Feature(
            "other_ranks",
            "trainer.slices=4",
            20,
            needs="ranks",
            refused=_SLICES,
            plain=True,
            on_resume="launcher.nproc=1",
        ),
    ],
    "precision": [
        Feature("tf32", "trainer.precision=tf32", 5, plain=True),
        Feature("bf16", "trainer.precision=bf16", gives="half", plain=True),
        Feature("fp16", "trainer.precision=fp16", gives="half", plain=True),
    ],
    # Where samples differ in shape, a compiled run resumes only to rounding. Generating code takes most of a minute.
    "compile": [
        Feature("traced", f"trainer.compile=true {callback('TracingOnly')}", 4, never="shapes", plain=True),
        Feature("compiled", "trainer.compile=true", 0, plain=True),
    ],
    "recompute": [
        Feature("recomputed_blocks", "trainer.activation_checkpointing=auto", 30, needs="blocks"),
        Feature("recomputed_backbone", "trainer.activation_checkpointing=backbone", 15, needs="net", plain=True),
    ],
    "optimizer": [
        *(_optimizer(name, 20) for name in OPTIMIZERS),
        Feature("muon", "optimizer=muon", 12, never="segmentation"),
        Feature("schedule_free", f"~optimizer +optimizer={_node('schedulefree.AdamWScheduleFree', 'lr:0.01')}", 8),
    ],
    "no_decay": [Feature("no_decay", "++optimizer.no_decay=true", 15)],
    "policy": [
        *map(_policy, ("constant", "exponential", "linear", "multistep", "phases", "step", "wsd")),
        _policy("plateau", "lr_policy.patience=0 lr_policy.threshold=0.2 lr_policy.gamma=0.5"),
        _policy("steps_with_lrs", "lr_policy.lrs=[0.01,0.003] lr_policy.steps=[0,5]"),
        _policy(
            "torch",
            "lr_policy.scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR +lr_policy.scheduler.T_max=auto",
        ),
    ],
    "multiplier": [
        Feature("slow_backbone", "lr_multiplier=backbone", never="detection language"),
        Feature("layerwise", "lr_multiplier=layerwise", never="detection"),
    ],
    "adapter": [Feature("lora", "adapter=lora adapter.rank=2 adapter.dropout=0.1", 16, never="detection")],
    "freezer": [
        Feature("thawing", f"freezer=dynamic +freezer.rules={_LATE}", 25, never="language", plain=True),
        Feature("frozen", "freezer=backbone", 6, never="language", refused={"lora": "freezes the whole adapter"}),
        Feature(
            "thawing_blocks",
            f"freezer=dynamic +freezer.rules={_LATE.replace('auto', 'blocks.0')}",
            25,
            needs="language",
            never="huggingface",
        ),
    ],
    "updates": [
        Feature("two_updates", _TWO_UPDATES, 12, never="muon lora", plain=True),
        Feature("idle_steps", f"{_TWO_UPDATES} updates.first.every=2 updates.second.every=2", 6, never="muon lora"),
        Feature(
            "own_tasks",
            f"{_TWO_UPDATES} updates.first.task={_OWN_TASK} updates.second.every=3",
            needs="net classes",
            never="muon lora",
        ),
    ],
    "average": [Feature("ema", "ema.decay=0.8", 25, refused={"schedule_free": "ema.decay"}, plain=True)],
    "clip": [Feature("clip", "trainer.clip_grad_norm=0.5", 25, plain=True)],
    "guard": [
        Feature(
            "bad_batch",
            f"guard.nonfinite=skip data.train._target_={HOOKS}.Spoilt +data.train.value=nan",
            25,
            needs="blobs",
            plain=True,
        ),
        Feature("spikes", "guard.nonfinite=skip guard.spike=2"),
    ],
    "schedule": [
        Feature(
            "schedule",
            "schedules.decay={phases:[{kind:linear,start:0,end:0.2}],sets:optimizer.weight_decay}",
            15,
            never="muon",
            plain=True,
        )
    ],
    "sampler": [
        Feature("balanced", "sampler=balanced", 15, needs="classes", refused={"stream": "sampler"}),
        Feature("by_length", "sampler=by_length", 40, needs="huggingface"),
        Feature(
            "backwards",
            f"loader.shuffle=true +sampler={_node(f'{HOOKS}.Backwards', 'dataset:auto')}",
            never="stream corpus",
            plain=True,
        ),
    ],
    "drop_last": [Feature("drop_last", "loader.drop_last=true")],
    "loader": [
        Feature("workers", "loader=multi_epoch loader.num_workers=1", 6, plain=True),
        Feature("workers_later", percent=6, plain=True, on_resume="loader.num_workers=2"),
        Feature("in_memory", "loader=in_memory", 30, needs="tensors"),
    ],
    "augment": [Feature("augment", "data.augment.flip=true data.augment.shift=1", 30, needs="images")],
    "loss": [
        Feature("mixup", "task.mixup=0.4 task.label_smoothing=0.1", 12, needs="classes", never="huggingface"),
        Feature("class_weights", "task.class_weights=balanced", 12, needs="classes", never="endless"),
    ],
    "packed": [
        Feature("pack", "data.pack=true", 50, needs="instructions"),
        Feature("mask_documents", "data.mask_documents=true", 50, needs="corpus"),
    ],
    "chunked": [Feature("chunked", "task.chunked=true", 40, needs="language")],
    "validation": [
        Feature(
            "named_sets",
            f"~data.val +data.val={{a:{_blobs(9, 1)},b:{_blobs(14, 2)}}}",
            20,
            needs="net classes",
            plain=True,
        ),
        Feature("group_folds", "data.folds=3 data.fold=1", 40, "folds", needs="groups"),
        Feature(
            "folds",
            "data.folds=3 data.fold=1",
            never="corpus bad_batch",
            refused={"stream": "data.folds", "live": "data.folds", "pack": "data.pack"},
        ),
    ],
    "test": [
        Feature("test_set", f"++data.test={_blobs(13, 3)}", 20, needs="net classes", plain=True),
        Feature("test_share", "data.test_share=0.15", 30, needs="table"),
    ],
    "metrics": [
        Feature(
            "torchmetrics",
            f"+metrics.f1={_node('torchmetrics.F1Score', 'task:multiclass,num_classes:auto')}",
            15,
            needs="classes",
            plain=True,
        ),
        Feature(
            "text_metric",
            "+metrics.cer._target_=torchmetrics.text.CharErrorRate trainer.val_new_tokens=4",
            30,
            needs="instructions",
            refused={"fsdp": "generated answers", "pack": "data.pack"},
        ),
    ],
    "early_stop": [Feature("early_stop", "early_stop.patience=1", 8)],
    "hidden_state": [
        Feature("hidden_in_callback", f"callbacks.own={_node('tests.support.hidden.Callback')}", 10, plain=True),
        Feature(
            "teacher", f"callbacks.teacher={_node('tests.support.hidden.Teacher')}", 6, needs="net", never="fsdp lora"
        ),
    ],
    "frozen_models": [
        Feature(
            "frozen_teacher",
            f"frozen.teacher={_node(f'{PARTS}.Net', 'dropout:0.5,batch_norm:true')} "
            f"callbacks.asking={_node('tests.support.teachers.Asking')}",
            8,
            needs="net",
            plain=True,
        )
    ],
    "unsplit": [Feature("unsplit_validation", "loader.split_val=false", 25, needs="ranks", plain=True)],
    "callbacks": [Feature("callback", f"callbacks.drawing={_node(f'{__name__}.Drawing')}", 25, plain=True)],
    "logger": [Feature("tensorboard", "logger=tensorboard", 6, plain=True)],
    "layers": [Feature("layers", "log.layers=true", 12, plain=True)],
    "sharded": [Feature("sharded", "checkpoint.sharded=true", 20, plain=True)],
    "spread": [Feature("spread", "checkpoint.spread=3 checkpoint.every_steps=1", 12, plain=True)],
    "branch": [Feature("repeat", percent=15, plain=True)],
    "changes_only": [Feature("changes_only", "checkpoint.changes_only=true", 12, plain=True)],
    "export": [
        Feature("program", percent=3, never="shapes out_of_memory", plain=True),
        Feature("pretrained_folder", percent=30, needs="huggingface"),
    ],
    "front": [
        Feature("python", percent=8, never="ranks SIGKILL", plain=True),
        Feature("grid", percent=2, plain=True, sweep="checkpoint.keep=3,4"),
        Feature(
            "zipped",
            percent=1,
            plain=True,
            sweep="checkpoint.keep=3,4 trainer.max_minutes=600,700 sweep.zip=[checkpoint.keep,trainer.max_minutes]",
        ),
        Feature("halving", percent=2, plain=True, sweep="checkpoint.keep=3,4 sweep.prune=halving sweep.prune_factor=2"),
        Feature("shared_steps", percent=2, plain=True, sweep=f"trainer.max_steps=8,{STEPS} sweep.share=true"),
    ],
    "closure": [
        Feature(
            "sam",
            f"optimizer._target_={optimizers.HERE}.SAM +optimizer.base_optimizer={optimizers.SGD} "
            "optimizer.closure=true",
            30,
            needs="sgd",
            never="fp16 fsdp updates",
        )
    ],
    "edits": [
        Feature("gradient_noise", optimizers.calling("Noise"), 6),
        Feature("edited_decay", optimizers.calling("Decaying"), 5),
        Feature("edited_flags", optimizers.calling("Unfreezing"), 10, needs="net", never="lora"),
        Feature(
            "averaged", optimizers.calling("Sampling"), 20, needs="net average", never="fsdp out_of_memory", plain=True
        ),
    ],
    "ramp": [
        Feature(
            "ramp",
            "loader.ramp={3:18,8:15}",
            12,
            never="detection five_passes",
            refused=dict.fromkeys(("stream", "live", "by_length", "lightning"), "loader.ramp"),
        )
    ],
    "mirror": [Feature("mirror", "checkpoint.mirror=mirrors/${now:%H%M%S%f}", 6, plain=True)],
    "stop": [
        Feature("SIGTERM", percent=20, plain=True),
        Feature("stop_at", percent=10, plain=True),
        Feature("SIGINT", percent=10, plain=True),
        Feature("SIGKILL", percent=25, plain=True),
        Feature("raise", percent=35, plain=True),
    ],
}
