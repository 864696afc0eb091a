"""Write a run's model as files for inference, with a JSON file on how to use them, and check their outputs."""

from pathlib import Path

from runner.cli.arguments import stored_run_parser
from runner.errors import ConfigError, require
from runner.store.run_dir import RunDir
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = stored_run_parser("export", __doc__)
    parser.add_argument("overrides", nargs="*", help="such as data.root=moved")
    parser.add_argument("--program", action="store_true", help="also write a torch.export program")
    parser.add_argument("--onnx", action="store_true", help="also write ONNX")
    parser.add_argument("--huggingface", action="store_true", help="write a folder for from_pretrained instead")
    parser.add_argument("--merge", action="store_true", help="with --huggingface: the whole model, not the adapter")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="the folder to write; default: RUN/export, or a folder in it"
    )
    options = parser.parse_intermixed_args(arguments)
    run = RunDir(options.run)
    run.read()  # A wrong path need not wait for torch.
    if options.huggingface and (options.program or options.onnx):
        raise ConfigError("--huggingface writes a folder of its own. Give --program and --onnx in another command.")
    if options.merge and not options.huggingface:
        raise ConfigError("--merge is for --huggingface. Every other export merges an adapter anyway.")
    for module in ("onnx", "onnxscript", "onnxruntime") if options.onnx else ():
        require(module, "onnx")
    from runner.inference.export import export
    from runner.inference.load import Stored

    stored = Stored(options.run, options.overrides, options.best, code=options.code)
    if options.huggingface:
        from runner.inference.pretrained_folder import export_folder

        name = "huggingface" + "-best" * options.best + "-merged" * options.merge
        written = export_folder(stored, (options.output or run.path / "export" / name).absolute(), options.merge)
    else:
        written = export(stored, (options.output or run.path / "export").absolute(), options.program, options.onnx)
    print(printable("\n".join(f"{path}: {finding}" for path, finding in written.items())))
    return 0
