"""Write a run's model as files for inference, and check their outputs against the model's."""

from pathlib import Path

from runner.cli.arguments import stored_run_parser
from runner.errors import require
from runner.run_dir import RunDir
from runner.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("export", __doc__)
    parser.add_argument("overrides", nargs="*", help="such as data.root=moved")
    parser.add_argument("--program", action="store_true", help="also write a torch.export program")
    parser.add_argument("--onnx", action="store_true", help="also write ONNX")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: RUN/export")
    options = parser.parse_intermixed_args(arguments)
    run = RunDir(options.run)
    has_val = run.read()["config"]["data"].get("val") is not None
    for module in ("onnx", "onnxscript", "onnxruntime") if options.onnx else ():
        require(module, "onnx")
    from runner.build.experiment import build_dataset
    from runner.build.probe import Probe
    from runner.engine.export import Exporter
    from runner.launch.inference import loaded

    folder = (options.output or run.path / "export").absolute()
    stem = "best" if options.best else "model"
    lines = []
    with loaded(options.run, ["trainer.device=cpu", *options.overrides], options.best, has_val) as (subject, group):
        if subject.val is None:
            subject.val = build_dataset(
                "data.train", subject.config["data"]["train"], subject.facts, model=subject.model
            )
        # Two sizes of batch, to check that the files take any.
        calls = [Probe(subject, size, group.device).model_inputs() for size in (3, 2)]
        exporter = Exporter(subject.model, subject.task, subject.folds(), calls)
        for wanted, suffix, write in (
            (True, "safetensors", exporter.safetensors),
            (options.program, "pt2", exporter.program),
            (options.onnx, "onnx", exporter.onnx),
        ):
            if wanted:
                path = folder / f"{stem}.{suffix}"
                lines.append(f"{path}: {write(path)}")
    print(printable("\n".join(lines)))
    return 0
