"""A plan, drawn in the terminal."""

from runner.assembly.data.class_counts import ClassCounts, class_counts
from runner.assembly.data.sampling import order_for
from runner.assembly.plan import Plan
from runner.cli.chart import chart, for_screen, sampled
from runner.introspection.members import read
from runner.optim.freezer import Stage
from runner.optim.schedule import count_elements, stage_at
from runner.parallel.group import Group
from runner.protocols import PolicyMembers
from runner.system.terminal import console, printable, table

_CLASSES_SHOWN = 40


def show(plan: Plan, names: bool) -> None:
    experiment, screen = plan.experiment, console()
    clock, model, stages = experiment.clock, experiment.model, experiment.stages

    def section(title: str, *parts: object) -> None:
        screen.print(f"\n{printable(title)}", style="bold")
        for part in parts:
            if isinstance(part, str):
                screen.print(for_screen(part), soft_wrap=True)
            else:
                screen.print(part)

    epochs = clock.total_steps / clock.steps_per_epoch
    length = f"{clock.total_steps:,} steps: {epochs:g} epochs of {clock.steps_per_epoch:,}"
    if experiment.order and experiment.order.ramp:  # Its epochs differ in length.
        length = f"{clock.total_steps:,} steps"
    section("Steps", f"{length}, with {order_for(experiment, Group()).describe()}")
    if counts := class_counts(experiment):
        section("Classes", table(["class", *counts.sizes], _class_rows(counts, names)))
    if sources := plan.sources():
        mixed = []
        for s in sources:
            sizes = (s["documents"], s["held_out"], s["tokens"], s["trained"])
            mixed.append((s["name"], *(f"{size:,}" for size in sizes), f"{s['share']:.1%}", s["repeats"]))
        columns = ["source", "documents", "held out", "tokens", "trained on", "share", "repeats"]
        section("Sources", table(columns, mixed))
    if example := plan.example():
        runs = [
            ("yes" if scored else "no", size, text.replace("\n", "\\n\n").removesuffix("\n"))
            for scored, size, text in example
        ]
        section("The first training example, as the model sees it", table(["scored", "tokens", "text"], runs))
    section("Layers", str(plan.summary))
    follows = read(PolicyMembers, experiment.policy).observe
    reacts = ["This policy reacts to validation results, so the real curve may differ."] if follows else []
    if updates := plan.updates():
        cells = [
            (u["name"], u["optimizer"], "its own" if u["own_pass"] else "shared", u["every"], f"{u['params']:,}")
            for u in updates
        ]
        section("Updates", table(["update", "optimizer", "pass", "every", "params"], cells))
    for update in updates:
        section(f"Learning rate of {update['name']}", curve(update["lr"]), *reacts)
    if not updates:
        section("Learning rate", curve(plan.rates), *reacts)
    if momentum := plan.momentum():
        section("Momentum, which lr_policy sets", value_curve(momentum))
    for name, values in plan.schedules().items():
        sets = f", which sets {experiment.values.sets[name]}" if name in experiment.values.sets else ""
        section(f"Schedule {name}{sets}", value_curve(values))
    peak = None if updates else max(plan.rates)  # Each update has its own.
    rows = [(g["name"], g["ratio"], peak and peak * g["ratio"], f"{g['params']:,}") for g in plan.groups()]
    section("Parameter groups", table(["group", "ratio", "peak rate", "params"], rows))
    changes = [
        (s.step, s.step / clock.steps_per_epoch, *(f"{n:,}" for n in count_elements(model, s)), ", ".join(s.rules))
        for s in stages
    ]
    section("Freezing", table(["step", "epoch", "trainable", "frozen", "rules"], changes), timeline(plan), *modes(plan))
    if names:
        groups = {name: group.name for group in experiment.groups for name in group.names}
        frozen = {name: ", ".join(steps for stage, steps in _spans(plan) if name in stage.frozen) for name in groups}
        listed = [(name, tuple(p.shape), groups[name], frozen[name]) for name, p in model.named_parameters()]
        section("Parameters", table(["name", "shape", "group", "frozen in steps"], listed))


def _class_rows(counts: ClassCounts, every: bool) -> list[list[str]]:
    shown = counts.classes if every else counts.classes[:_CLASSES_SHOWN]
    rows = [
        [name, *(f"{counts.counts[split][label]:,}" if split in counts.counts else "" for split in counts.sizes)]
        for label, name in enumerate(shown)
    ]
    if hidden := len(counts.classes) - len(shown):
        rows.append([f"({hidden:,} more: --names)", *[""] * len(counts.sizes)])
    return [*rows, ["(all samples)", *(f"{size:,}" for size in counts.sizes.values())]]


def curve(rates: list[float]) -> str:
    peak = max(rates)
    summary = f"first {rates[0]:.4g}, peak {peak:.4g} at step {rates.index(peak)}, last {rates[-1]:.4g}"
    return f"{chart(rates, 0, peak, 'step', '0', str(len(rates) - 1))}\n{summary}"


def value_curve(values: list[float]) -> str:
    """Unlike `curve`, it starts at the lowest value and not at 0, since a momentum stays close to 1."""
    low, high = min(values), max(values)
    if low == high:
        return f"{low:.6g} at every step"
    summary = f"first {values[0]:.6g}, lowest {low:.6g}, highest {high:.6g}, last {values[-1]:.6g}"
    return f"{chart(values, low, high, 'step', '0', str(len(values) - 1))}\n{summary}"


def modes(plan: Plan) -> list[str]:
    """Lines that name the modules held in eval mode during training, and those that a rule holds in train mode."""
    lines = []
    for stage, steps in _spans(plan):
        when = f"Steps {steps}"
        for mode in ("eval", "train"):
            fixed = [name for name, own in stage.modes.items() if own == mode]
            if outermost := [name for name in fixed if stage.modes.get(name.rpartition(".")[0]) != mode]:
                lines.append(f"{when}: in {mode} mode by a rule: {', '.join(outermost)}")
        if stage.still:
            lines.append(f"{when}: {stage.held_norms()}")
    return lines


def timeline(plan: Plan) -> str:
    """A line for each of the largest modules whose parameters all freeze and thaw together, or nearly."""
    stages, steps = plan.experiment.stages, sampled(len(plan.rates))
    if not any(stage.frozen for stage in stages):
        return "Nothing is frozen."
    names = [name for name, _ in plan.experiment.model.named_parameters()]
    modules = _modules(names, {name: tuple(name in stage.frozen for stage in stages) for name in names})
    lines = []
    for module, members in modules.items():
        counts = [len(stage_at(stages, step).frozen.intersection(members)) for step in steps]
        bar = "".join("█" if count == 0 else "·" if count == len(members) else "▒" for count in counts)
        lines.append(f"{module:<{max(map(len, modules))}}  {bar}")
    return "\n".join(["", *lines, "█ trains   ▒ partly frozen   · frozen"])


def _modules(names: list[str], history: dict[str, tuple[bool, ...]], depth: int = 1) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {}
    for name in names:
        children.setdefault(".".join(name.split(".")[:depth]), []).append(name)
    result = {}
    for child, members in children.items():
        mixed = len({history[name] for name in members}) > 1
        parts = _modules(members, history, depth + 1) if mixed and depth < 3 else {}
        result.update(parts if 0 < len(parts) <= 24 else {child: members})
    return result


def _spans(plan: Plan) -> list[tuple[Stage, str]]:
    """Each stage of freezing with its steps, as in "0-99"."""
    stages = plan.experiment.stages
    ends = [*(stage.step for stage in stages[1:]), len(plan.rates)]
    return [(stage, f"{stage.step}-{end - 1}") for stage, end in zip(stages, ends, strict=True)]
