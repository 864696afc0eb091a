"""Seeded draws of features in combination, and what a user would check of each."""

import copy
import json
import random
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch._inductor
from safetensors.torch import load_file
from torch.nn import functional as F

import runner
from tests.support.features import FEATURES, OPTIMIZERS, STEPS, THAW, Feature
from tests.support.parts import Net, blobs
from tests.support.runs import assert_close, assert_same_run, callback, record, weights

COMMON = f"trainer.max_steps={STEPS} trainer.val_every_steps=4 log.period=3 loader.batch_size=12 loader.num_workers=0"
COMMON += " trainer.threads=1 launcher.nproc=1 logger=none +hydra.job.env_set.XDG_CACHE_HOME=cache"
# Half precision rounds each pass, so how the batch is cut shows. TF32 has fp16's digits, where a device has it.
TOLERANCE = {"fp32": 2e-5, "tf32": 2e-5, "fp16": 5e-3, "bf16": 3e-2}
ON_HARDWARE = TOLERANCE | {"fp32": 1e-4, "tf32": TOLERANCE["fp16"]}
_REFUSALS_KEPT = 0.15  # A draw that is refused tries nothing else.


@dataclass
class Draw:
    seed: int
    features: dict[str, Feature]  # by group

    def __contains__(self, tag):
        return any(tag in (group, f.name, *f.gives.split()) for group, f in self.features.items())

    def __str__(self):
        return "-".join([str(self.seed), *(feature.name for feature in self.features.values())])

    def name(self, group, default=None):
        return self.features[group].name if group in self.features else default

    def words(self, field):
        return [word for feature in self.features.values() for word in getattr(feature, field).split()]

    def refusals(self):
        """Words of which the refusal must have one. With none, the draw must run."""
        return [words for f in self.features.values() for tag, words in f.refused.items() if tag in self]

    def makes_sense(self):
        if "plain" in self and not all(feature.plain for feature in self.features.values()):
            return False
        return not any(tag in self for tag in self.words("never"))


def draw(seed, having="", without=""):
    """`having` names features, and `without` tags. Each group has its own generator, so a new one moves no other."""
    fixed = {group: f for group, options in FEATURES.items() for f in options if f.name in having.split()}
    assert len(fixed) == len(having.split()), f"{having} has an unknown name, or two of one group"
    found = Draw(seed, fixed)
    for group, options in FEATURES.items():
        rng, left = random.Random(f"{seed} {group}"), 100 - sum(feature.percent for feature in options)
        may_be_refused = rng.random() < _REFUSALS_KEPT and not having
        choices = [] if group in fixed else [(Draw(seed, found.features | {group: f}), f) for f in options]
        possible = [
            (more, feature.percent)
            for more, feature in choices
            if all(tag in found for tag in feature.needs.split())
            and more.makes_sense()
            and not any(tag in more for tag in without.split())
            and (may_be_refused or more.refusals() == found.refusals())
        ]
        if possible:
            draws, percents = zip(*possible, (found, left), strict=True)
            (found,) = rng.choices(draws, percents)
    return Draw(seed, {group: found.features[group] for group in FEATURES if group in found.features})


def plain_weights(case, device="cpu"):
    """What a plain PyTorch loop gives. It runs on the CPU, except in bf16.

    A device's autocast rounds other operations than the CPU's. In bf16 that can flip the sign of a gradient near 0,
    which RMSprop and Adam turn into a whole step.
    """
    torch.manual_seed(0)
    device = device if "bf16" in case else "cpu"
    model = Net().to(device)
    average, decay = copy.deepcopy(model.state_dict()), 0.8 if "ema" in case else 0
    kind, options = OPTIMIZERS[case.name("optimizer")]
    optimizer = kind(model.parameters(), **options)
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(case.name("precision"))
    scaler = torch.amp.GradScaler("cpu", enabled=half is torch.float16)
    batches = list(
        zip(*((t.flip(0) if "backwards" in case else t).to(device).split(12) for t in blobs(50)), strict=True)
    )
    for step in range(STEPS):
        model.backbone.requires_grad_("thawing" not in case or step >= THAW)
        if "bad_batch" in case and step % 5 == (1 if "backwards" in case else 2):  # the batch with sample 30
            continue
        if "schedule" in case:
            optimizer.param_groups[0]["weight_decay"] = 0.2 * step / STEPS
        optimizer.zero_grad()
        with torch.autocast(device, half, enabled=bool(half)):
            loss = F.cross_entropy(model(batches[step % 5][0]), batches[step % 5][1])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        for part in (["weight", "bias"] if "two_updates" in case else [""]) if "clip" in case else []:
            torch.nn.utils.clip_grad_norm_([p for name, p in model.named_parameters() if part in name], 0.5)
        scaler.step(optimizer)
        scaler.update()
        average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
    return {name: value.cpu() for name, value in average.items()}


class Check:
    """One draw, in the working directory. `whole` is its unbroken run. One rank runs in this process where it can."""

    def __init__(self, case, cli, spawn, device="cpu", tolerance=TOLERANCE):
        self.case, self.cli, self.spawn, self.device = case, cli, spawn, device
        self.tolerance = tolerance[case.name("precision", "fp32")]
        self.rng = random.Random(case.seed)
        self.period = self.rng.randint(2, 5)
        self.overrides = [*COMMON.split(), *case.words("overrides"), f"checkpoint.keep_every={self.period}"]
        self.overrides += [f"trainer.device={device}", *(["trainer.deterministic=true"] * (device != "cpu"))]

    def all(self):
        if self.trains():
            self.resumes_to_the_same_bits()
            self.branch_equals_its_parent()
            self.past_steps_repeat()
            self.sweep_equals_the_single_run()

    def trains(self):
        """Returns False for a draw that is rightly refused."""
        print("runner", *self.overrides)
        for feature in self.case.features.values():
            if feature.files:
                feature.files()
        if reasons := self.case.refusals():
            output = self.command(*self.overrides, "hydra.run.dir=whole", code=2)
            assert any(words in output for words in reasons) and not Path("whole").exists(), output
            return False
        self.command(*self.overrides, "hydra.run.dir=whole")
        assert all(name.startswith(self.device) for name in record("whole")["provenance"]["devices"])
        if "plain" in self.case:
            assert_close(self.exported(), plain_weights(self.case, self.device), self.tolerance)
        else:
            assert all(tensor.isfinite().all() for tensor in self.exported().values())
        self.eval_equals_the_last_validation()
        return True

    def command(self, *arguments, code=0, apart=False):
        if apart or "ranks" in self.case:
            command = self.spawn(*arguments)
            command.wait(code, timeout=400)
            return command.output
        return "".join(vars(self.here(self.cli, *arguments, code=code)).values())

    def here(self, function, *arguments, **options):
        """Call it, and leave nothing compiled for the next command."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "compile", torch.compile)  # TracingOnly replaces both.
            patch.setattr(torch._inductor, "compile", torch._inductor.compile)
            try:
                return function(*arguments, **options)
            finally:
                if "compile" in self.case:
                    torch.compiler.reset()

    def exported(self):
        if "pretrained_folder" in self.case:
            merge = ["--merge"] * ("lora" in self.case)
            assert "outputs within" in self.cli("export", "whole", "--huggingface", *merge, "-o", "export").out
            return load_file("export/model.safetensors")
        assert "outputs within" in self.cli("export", "whole", *["--program"] * ("program" in self.case)).out
        found = load_file("whole/export/model.safetensors")
        if "lora" not in self.case:
            assert_close({name: found[name] for name in weights("whole")}, weights("whole"), 0)
        return found

    def eval_equals_the_last_validation(self):
        """Exactly, unless `eval` cuts other batches, or reads weights that have the targets' scale folded in."""
        tags = ("ranks", "slices", "out_of_memory", "regression")
        rounding = self.tolerance if any(tag in self.case for tag in tags) else 0
        for split in ("val", "test") if "test" in self.case else ("val",):
            expected = {k: v for k, v in record("whole")["metrics"].items() if k.startswith(f"{split}/")}
            if "python" in self.case:
                found = runner.load("whole").evaluate(split=split)
            else:
                found = json.loads(self.cli("eval", "whole", "--split", split).out.splitlines()[-1])
            assert expected and {k: found[k] for k in expected} == pytest.approx(expected, rel=rounding, abs=rounding)
        if self.case.seed % 2:
            self.rows_give_the_loss()

    def rows_give_the_loss(self):
        rows, metrics = runner.load("whole").samples(), record("whole")["metrics"]
        assert rows and len({(row.get("set"), row["index"]) for row in rows}) == len(rows)
        if "val/loss" in metrics:
            mean = sum(row["loss"] * row["count"] for row in rows) / sum(row["count"] for row in rows)
            assert mean == pytest.approx(metrics["val/loss"], rel=self.tolerance, abs=self.tolerance)

    def resumes_to_the_same_bits(self):
        how, ran, later = self.case.name("stop"), record("whole"), self.case.words("on_resume")
        at, rank = self.rng.randint(1, ran["step"] - 3), self.rng.randrange(ran["world_size"])
        overrides = [*self.overrides, callback("Trip", at=at, action=how, rank=rank)]
        print(f"{how} on rank {rank} after {at} steps")
        if how == "stop_at":
            self.command(*self.overrides, f"trainer.stop_at={at}", "hydra.run.dir=stopped", code=75)
        elif "python" in self.case:
            with pytest.raises({"raise": runner.RunError, "SIGINT": KeyboardInterrupt, "SIGTERM": SystemExit}[how]):
                self.here(runner.train, *overrides, directory="stopped")
        else:
            killed = 1 if "ranks" in self.case else -signal.SIGKILL
            code = {"raise": 1, "SIGINT": 130, "SIGTERM": 143, "SIGKILL": killed}[how]
            self.command(*overrides, "hydra.run.dir=stopped", code=code, apart=how == "SIGKILL")
        assert record("stopped")["step"] == at if how == "stop_at" else Path(f"stopped/tripped-{at}-{rank}").exists()
        assert how == "SIGKILL" or at <= record("stopped")["step"] < ran["step"]
        if "python" in self.case:
            self.here(runner.resume, "stopped", *later)
        else:
            self.command("resume", "stopped", *later)
        assert_same_ending("stopped")

    def branch_equals_its_parent(self):
        step = self.rng.randrange(self.period, record("whole")["step"], self.period)
        self.command("branch", "whole", "--step", 0 if "repeat" in self.case else step, "hydra.run.dir=branch")
        assert_same_ending("branch")

    def past_steps_repeat(self):
        """A third of the draws replay a step, and a third verify the run that was stopped."""
        if self.case.seed % 3 == 0:
            step = self.rng.randrange(record("whole")["step"])
            lines = self.command("replay", "whole", "--step", step, "--json").splitlines()
            found = json.loads(next(line for line in lines if line.startswith('{"step"')))
            assert found["loss"] == found["recorded_loss"] and found["layers"]
            assert (
                len(found["samples"])
                <= [n for first, n in record("whole")["facts"]["batch_sizes"] if first <= step][-1]
            )
            assert bool(found["samples"]) != ("no_data" in self.case)
        elif self.case.seed % 3 == 1:
            assert "the same bits" in self.command("verify", "stopped")
        else:
            self.diff_finds_the_twins_equal()

    def diff_finds_the_twins_equal(self):
        """Without the resumed run's last checkpoints, the steps since an earlier one must be taken again."""
        shutil.copytree("stopped", "twin", symlinks=True)
        last = record("twin")["step"]
        for path in Path("twin/checkpoints").glob("*.pt"):
            if path.name.startswith("best") or int(path.stem.rpartition("_")[2]) > last - 3:
                path.unlink()
        lines = self.command("diff", "whole", "twin", "--json").splitlines()
        found = json.loads(next(line for line in lines if line.startswith('{"runs"')))
        assert found["step"] is None and found["repeats"] and found["start"] < last

    def sweep_equals_the_single_run(self):
        if sweep := self.case.words("sweep"):
            swept = {word.partition("=")[0] for word in sweep}
            rest = [word for word in self.overrides if word.partition("=")[0] not in swept]
            self.command("--multirun", *rest, *sweep, "sweep.parallel=1", "hydra.sweep.dir=sweep", apart=True)
            jobs = {job: record(job) for job in ("sweep/0", "sweep/1")}
            full = [job for job, ran in jobs.items() if ran["status"] != "pruned" and ran["total_steps"] == STEPS]
            assert full
            for job in full:
                assert_same_ending(job)


def assert_same_ending(run):
    assert_same_run(run, "whole")
    for key in ("step", "metrics", "best", "skipped_steps"):
        assert record(run)[key] == record("whole")[key], key
