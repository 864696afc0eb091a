"""Features in combination, each run held against a plain PyTorch loop or a clear refusal.

`make test-slow` tries every pair of values, on the CPU and on a device. A new feature adds its line to FEATURES.
"""

import copy
import random
from itertools import combinations
from pathlib import Path

import torch
from torch.nn import functional as F

from tests.support.cramped import CRAMPED
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN
from tests.support.runs import TINY, assert_close, assert_same_run, callback, record, weights

STEPS, THAW = 12, 6
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "momentum": 0.5, "weight_decay": 0.01}),
}
FEATURES = {
    "optimizer": list(OPTIMIZERS),
    "ranks": [1, 2, 3],
    "parallel": ["ddp", "fsdp"],
    "compile": [False, True],
    "precision": ["fp32", "tf32", "bf16", "fp16"],
    "average": [None, 0.8],
    "accumulate": [1, 2, 5, "auto"],
    "freezing": [False, True],
    "clip": [None, 0.5],
    "guard": [False, True],
    "updates": [False, True],
    "schedule": [False, True],
    "sampler": [False, True],
    "stop": [None, "SIGTERM", "raise"],
}
# Half precision rounds each pass, so how the batch is cut shows. TF32 has fp16's digits, where a device has it.
TOLERANCE = {"fp32": 2e-5, "tf32": 2e-5, "fp16": 5e-3, "bf16": 3e-2}
ON_HARDWARE = TOLERANCE | {"fp32": 1e-4, "tf32": TOLERANCE["fp16"]}


def draw(rng, **fixed):
    """A case that is refused tries nothing else, so this gives one only if `fixed` leaves no other."""
    for _ in range(20):
        case = {name: rng.choice(values) for name, values in FEATURES.items()} | fixed
        if not refusal(case):
            break
    return case


def overrides(case, device="cpu"):
    frozen = f"+freezer.rules={{early:{{regex:backbone}},late:{{regex:backbone,frozen:false,step:{THAW}}}}}"
    return [
        *(*TINY, *PLAIN, f"trainer.max_steps={STEPS}", f"optimizer={case['optimizer']}"),
        *(f"optimizer.{key}={value}" for key, value in OPTIMIZERS[case["optimizer"]][1].items()),
        f"launcher.nproc={case['ranks']}",
        *([] if device == "cpu" else [f"trainer.device={device}", "trainer.deterministic=true"]),
        *([CRAMPED] if case["accumulate"] == "auto" else []),
        *(f"trainer.{key}={case[key]}" for key in ("parallel", "compile", "precision", "accumulate")),
        f"trainer.clip_grad_norm={case['clip'] or 'null'}",
        f"ema.decay={case['average'] or 'null'}",
        *(["freezer=dynamic", frozen] if case["freezing"] else []),
        *(["updates.body.params=backbone", "updates.head.params=rest"] if case["updates"] else []),
        *([_SCHEDULE] if case["schedule"] else []),
        *(_BACKWARDS if case["sampler"] else []),
        *(["guard.nonfinite=skip", *_SPOILT] if case["guard"] else []),
    ]


_SCHEDULE = "schedules.decay={phases:[{kind:linear,start:0,end:0.2}],sets:optimizer.weight_decay}"
_BACKWARDS = ["loader.shuffle=true", "+sampler={_target_:tests.support.hooks.Backwards,dataset:auto}"]
_SPOILT = ["data.train._target_=tests.support.hooks.Spoilt", "+data.train.value=nan"]


def expected(case):
    torch.manual_seed(0)
    model = Net()
    average = copy.deepcopy(model.state_dict())
    kind, options = OPTIMIZERS[case["optimizer"]]
    optimizer = kind(model.parameters(), **options)
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(case["precision"])
    scaler = torch.amp.GradScaler("cpu", enabled=half is torch.float16)
    batches = list(
        zip(*((tensor.flip(0) if case["sampler"] else tensor).split(12) for tensor in blobs(50)), strict=True)
    )
    for step in range(STEPS):
        model.backbone.requires_grad_(not case["freezing"] or step >= THAW)
        if case["guard"] and step % 5 == (1 if case["sampler"] else 2):  # the batch with sample 30
            continue
        if case["schedule"]:
            optimizer.param_groups[0]["weight_decay"] = 0.2 * step / STEPS
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled=bool(half)):
            loss = F.cross_entropy(model(batches[step % 5][0]), batches[step % 5][1])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        for part in ([model.backbone, model.head] if case["updates"] else [model]) if case["clip"] else []:
            torch.nn.utils.clip_grad_norm_(part.parameters(), case["clip"])
        scaler.step(optimizer)
        scaler.update()
        decay = case["average"] or 0
        average = {name: decay * average[name] + (1 - decay) * value for name, value in model.state_dict().items()}
    return average


def refusal(case):
    """Words that the refusal must have, or None if the case must run."""
    if case["accumulate"] == "auto":
        return "trainer.accumulate=auto" if case["parallel"] == "fsdp" else None
    return "cannot be split" if case["ranks"] * case["accumulate"] > 12 else None


def check(case, spawn, device="cpu", tolerance=TOLERANCE):
    """The plain loop runs on the CPU, wherever the case does."""
    whole = spawn(*overrides(case, device), "hydra.run.dir=whole")
    if words := refusal(case):
        whole.wait(2)
        assert words in whole.output and not Path("whole").exists()
        return
    whole.wait(0, timeout=400)
    assert all(name.startswith(device) for name in record("whole")["provenance"]["devices"])
    assert_close(weights("whole"), expected(case), tolerance[case["precision"]])
    if case["stop"]:
        trip = callback("Trip", at=7, action=case["stop"])
        stopped = spawn(*overrides(case, device), trip, "hydra.run.dir=run")
        stopped.wait(1 if case["stop"] == "raise" else 143, timeout=400)
        assert 0 < record("run")["step"] < STEPS
        spawn("resume", "run").wait(0, timeout=400)
        assert_same_run("run", "whole")


def label(case):
    return "-".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)


def covering_all_pairs(seed=0):
    def pairs(case):
        return set(combinations(case.items(), 2))

    rng, cases = random.Random(seed), []
    values = [(name, value) for name, options in FEATURES.items() for value in options]
    left = {(first, second) for first, second in combinations(values, 2) if first[0] != second[0]}
    while left:
        fixed = dict(min(left, key=str))
        case = max((draw(rng, **fixed) for _ in range(200)), key=lambda case: len(pairs(case) & left))
        left -= pairs(fixed) if refusal(case) else pairs(case)
        cases.append(case)
    return cases
