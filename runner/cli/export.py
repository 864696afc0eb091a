"""Write a run's model as files for inference, with a JSON file on how to use them, and check their outputs."""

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
    run.read()  # A wrong path need not wait for torch.
    for module in ("onnx", "onnxscript", "onnxruntime") if options.onnx else ():
        require(module, "onnx")
    from runner.inference.export import export
    from runner.inference.load import Stored

    folder = (options.output or run.path / "export").absolute()
    written = export(
        Stored(options.run, options.overrides, options.best, code=options.code), folder, options.program, options.onnx
    )
    print(printable("\n".join(f"{path}: {finding}" for path, finding in written.items())))
    return 0
