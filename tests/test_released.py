"""What was released keeps working: every `_target_` that a stored config may name, and stored runs of each kind."""

import inspect
import json
import shutil
import sys
from pathlib import Path

import pytest
from hydra.utils import get_object

from tests.support.kernels import assert_released_weights, rounds_as_released
from tests.support.runs import ROOT, assert_same_run, callback, record, rows

WARMUP = "warmup_steps warmup_epochs warmup_share warmup_factor warmup_method"
TABLE = "split path target target_kind val_path val_share seed decimal encoding"
# Each path with the arguments that a released option gives it. Lines are added here, and never changed or removed.
TARGETS = [
    ("hydra_plugins.runner_plugins.OptunaSweeper", "n_trials sampler seed params"),
    ("hydra_plugins.runner_plugins.RunnerLauncher", ""),
    ("runner.data.coco.COCO", "root images annotations flip box_frame"),
    ("runner.data.coco.COCO", "root images annotations classes box_frame"),
    ("runner.data.digits.Digits", "split"),
    ("runner.data.fashion_mnist.FashionMNIST", "root url split"),
    ("runner.data.image_files.ImageFiles", "size"),
    ("runner.data.image_files.SmallImageFiles", "input_shape"),
    ("runner.data.image_files.WholeImages", ""),
    ("runner.data.image_folder.ImageFolder", "root split size transforms min_crop_area val_share seed verify"),
    ("runner.data.image_folder.ImageFolder", "root split classes size val_share seed verify"),
    ("runner.data.table.Rows", "columns decimal encoding"),
    ("runner.data.table.Table", f"{TABLE} categorical drop"),
    ("runner.data.table.Table", f"{TABLE} columns classes"),
    ("runner.data.text.Characters", "split path context val_share encoding"),
    ("runner.data.text.Characters", "split path context val_share encoding alphabet"),
    ("runner.data.torchvision_sets.CIFAR10", "root download split"),
    ("runner.data.torchvision_sets.MNIST", "root download split"),
    ("runner.data.voc.VOC", "root split flip keep_difficult box_frame"),
    ("runner.data.voc.VOC", "root split classes keep_difficult box_frame"),
    ("runner.loader.choose.choose", "num_workers"),
    ("runner.loader.in_memory.InMemory", "num_workers"),
    ("runner.loader.multi_epoch.MultiEpoch", "num_workers prefetch"),
    ("runner.models.cnn.CNN", "input_shape num_outputs channels convs_per_stage hidden dropout batch_norm"),
    (
        "runner.models.faster_rcnn.faster_rcnn",
        "num_classes name pretrained stages fpn anchor_sizes aspect_ratios min_size max_size box_batch_size_per_image "
        "box_positive_fraction rpn_pre_nms_top_n_train rpn_post_nms_top_n_train rpn_pre_nms_top_n_test "
        "rpn_post_nms_top_n_test",
    ),
    ("runner.models.gpt.GPT", "vocab_size context width depth heads dropout"),
    ("runner.models.mlp.MLP", "input_shape num_outputs hidden dropout batch_norm"),
    ("runner.models.zoo.timm_model", "name pretrained num_outputs"),
    ("runner.models.zoo.torchvision_model", "name pretrained num_outputs"),
    ("runner.optim.freezer.Freezer", "clock rules freeze_norm_stats"),
    ("runner.optim.lr_multiplier.Multiplier", "rules"),
    ("runner.optim.lr_policy.Constant", f"clock lr {WARMUP}"),
    ("runner.optim.lr_policy.Cosine", f"clock lr min_lr {WARMUP}"),
    ("runner.optim.lr_policy.Exponential", f"clock lr gamma {WARMUP}"),
    ("runner.optim.lr_policy.Linear", f"clock lr min_lr {WARMUP}"),
    ("runner.optim.lr_policy.MultiStep", f"clock lr milestones milestone_epochs gamma {WARMUP}"),
    ("runner.optim.lr_policy.Plateau", f"clock lr metric mode gamma patience threshold cooldown min_lr {WARMUP}"),
    ("runner.optim.lr_policy.Step", f"clock lr step_size step_size_epochs gamma {WARMUP}"),
    ("runner.optim.lr_policy.StepsWithLrs", f"clock lrs steps epochs {WARMUP}"),
    ("runner.optim.phases.Phases", "clock lr phases"),
    ("runner.optim.siamfcpp.freezer", "clock schedule freeze_norm_stats"),
    ("runner.optim.siamfcpp.lr_multiplier", "schedule"),
    ("runner.optim.siamfcpp.lr_policy", "clock schedule"),
    ("runner.stats.tensorboard.TensorBoard", "run graph"),
    ("runner.stats.trackers.MLflow", "run experiment tracking_uri"),
    ("runner.stats.trackers.WandB", "run project entity mode"),
    ("runner.tasks.classification.Classification", "label_smoothing"),
    ("runner.tasks.detection.Detection", "normalize_boxes min_score"),
    ("runner.tasks.language_model.LanguageModel", ""),
    ("runner.tasks.regression.Regression", "loss standardize"),
    ("torch.optim.Adam", "lr betas eps weight_decay"),
    ("torch.optim.AdamW", "lr betas eps weight_decay"),
    ("torch.optim.RMSprop", "lr alpha eps momentum weight_decay"),
    ("torch.optim.SGD", "lr momentum nesterov weight_decay"),
    # examples/own_model and examples/huggingface
    ("mine.Net", "width"),
    ("mine.Points", "split"),
    ("tokens.windows", "split path context tokenizer"),
    ("transformers.AutoModelForCausalLM.from_pretrained", "pretrained_model_name_or_path use_cache"),
]
# How many arguments runner itself puts first: the parameters, the files to read, or a source and a device.
SUPPLIED = {"torch.optim.": 1, "runner.data.image_files.": 1, "runner.data.table.Rows": 1, "runner.loader.": 2}
# For each kind of stored run: the run that was interrupted, and an input for `predict`.
KINDS = {
    "sweep": ("run/1", "new.png"),
    "search": ("run/2", "new.png"),
    "table": ("run", "new.csv"),
    "detector": ("run", "voc/JPEGImages/6.png"),
    "forecast": ("run", "new.csv"),
    "updates": ("run", "new.csv"),
    "corpus": ("run", "new.txt"),
    "adapter": ("run", "new.csv"),
    "stream": ("run", "new.png"),
    "fitted": ("run", "new.png"),
    "attributes": ("run", "new.png"),
    "pruned": ("run/1", "new.csv"),
    "shared": ("run/1", "new.csv"),
}


@pytest.mark.parametrize(("path", "arguments"), TARGETS, ids=[path for path, _ in TARGETS])
def test_a_released_target_takes_its_released_arguments(path, arguments, monkeypatch):
    for example in ("own_model", "huggingface"):
        monkeypatch.syspath_prepend(ROOT / "examples" / example)
    first = [None] * sum(count for prefix, count in SUPPLIED.items() if path.startswith(prefix))
    try:
        target = get_object(path)
    finally:
        for module in ("mine", "tokens"):  # Other tests have modules of these names.
            sys.modules.pop(module, None)
    inspect.signature(target).bind(*first, **dict.fromkeys(arguments.split()))  # It raises as the call would.


def unpack(kind):
    """Copy a stored project into the working directory, and return what the release that made it answered."""
    (folder,) = (ROOT / "tests/stored").glob(f"format_*/{kind}")
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    return json.loads(Path("answers.json").read_text())


def close_to(expected):
    """`expected`, with room in its numbers for another CPU's rounding."""
    if isinstance(expected, dict):
        return {key: close_to(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(close_to, expected))
    return pytest.approx(expected, rel=1e-4, abs=1e-5) if isinstance(expected, float) else expected


def assert_answers(found, expected):
    """Rows that have all that the released ones had. They may have gained keys."""
    assert [{key: row[key] for key in old} for row, old in zip(found, expected, strict=True)] == close_to(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_opens_and_gives_the_released_answers(kind, cli):
    answers, (run, new) = unpack(kind), KINDS[kind]
    assert_answers(cli("compare", "run", "--json").json(), answers["compare"])
    assert_answers([json.loads(cli("eval", run).out.splitlines()[-1])], [answers["eval"]])
    predictions = cli("predict", run, new, "--json").out.replace(str(Path.cwd()), "/project")
    assert_answers(list(map(json.loads, predictions.splitlines())), answers["predict"])
    assert "outputs within" in cli("export", run).out
    cli("report", "run", "-o", "report.html")
    assert record(run)["monitor"]["metric"] in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "stopped", "logged"),
    [
        *(
            (kind, 7, [0, 3, 6, 9, 11])
            for kind in ("table", "forecast", "updates", "corpus", "adapter", "stream", "fitted", "attributes")
        ),
        ("detector", 4, [0, 3, 6, 8]),
    ],
)
def test_a_stored_run_resumes_to_the_unbroken_weights(kind, stopped, logged, cli):
    unpack(kind)
    assert f"after {stopped} steps" in cli("resume", "run").out
    assert_released_weights("run", "unbroken")
    assert [row["iter"] for row in rows("run", "loss")] == logged
    validated = {name: value for name, value in record("run")["metrics"].items() if not name.startswith("test/")}
    assert_answers([json.loads(cli("eval", "run").out.splitlines()[-1])], [validated])


@pytest.mark.parametrize("kind", [kind for kind, (run, _) in KINDS.items() if run == "run"])
def test_a_stored_run_that_is_begun_again_here_resumes_to_the_same_bits(kind, cli):
    """This is exact on any CPU. Without its checkpoints, a run resumes from step 0 as its own format has it."""
    unpack(kind)
    step, released = record("run")["step"], [row["loss"] for row in rows("run", "loss")]
    shutil.rmtree("run/checkpoints")
    shutil.copytree("run", "whole")
    cli("resume", "whole")
    cli("resume", "run", callback("Trip", at=step), code=143)
    assert f"after {step} steps" in cli("resume", "run").out
    assert_same_run("run", "whole")
    assert [row["loss"] for row in rows("whole", "loss")][:2] == pytest.approx(released[:2], rel=1e-5)
    # Batch norm over two or three samples amplifies another CPU's rounding to 3e-4 in twelve steps.
    if kind != "fitted" or rounds_as_released():
        assert_released_weights("whole", "unbroken")


@pytest.mark.parametrize(("kind", "finished"), [("sweep", 1), ("search", 2)])
def test_a_stored_sweep_resumes_to_the_unbroken_weights(kind, finished, spawn, cli):
    unpack(kind)
    jobs = [Path("run", str(number)) for number in range(finished + 2)]
    before = [record(job) for job in jobs[:-1]]
    assert [job["status"] for job in before] == ["finished"] * finished + ["interrupted"] and not jobs[-1].exists()
    spawn("resume", "run").wait(0)
    for job in jobs:
        assert_released_weights(job, Path("unbroken", job.name))
    assert [record(job) for job in jobs[:finished]] == before[:finished]
    assert "Resuming after 5 steps" in (jobs[finished] / "train.log").read_text()
    assert sum(row["n"] for row in cli("compare", "run", "--json").json()) == len(jobs)


@pytest.mark.parametrize(
    ("kind", "ends"), [("pruned", ["pruned", "finished", "pruned"]), ("shared", ["finished", "finished"])]
)
def test_a_stored_sweep_that_prunes_or_shares_ends_as_the_unbroken_one(kind, ends, spawn):
    unpack(kind)
    spawn("resume", "run").wait(0)
    assert [record(f"run/{job}")["status"] for job in range(len(ends))] == ends
    for job in (job for job, end in enumerate(ends) if end == "finished"):
        assert_released_weights(f"run/{job}", f"unbroken/{job}")
