import json
import shutil
from pathlib import Path

import pytest

import runner
from tests.device.cases import QUIET, Case, assert_trained_alike, fashion_files, slow_but
from tests.support.language import save_gpt2, sums, write_lines
from tests.support.own_loss import save_t5
from tests.support.runs import ROOT, record

EXAMPLES = ROOT / "examples"


def on_fashion(*overrides):
    return lambda: Case([*fashion_files(), "optimizer.lr=1e-4", *overrides], draws=True)


def huggingface():
    save_gpt2()
    Path("a.txt").write_text("A run resumes to the same bits. " * 10)
    model = ["model.pretrained_model_name_or_path=gpt2", *(f"+model.{p}_pdrop=0" for p in ("attn", "embd", "resid"))]
    return Case(["--config-dir=conf", "experiment=causal_lm", "data.path=a.txt", "data.context=8", *model])


def distillation():
    data = fashion_files()
    small = ["model.channels=[2]", "model.hidden=4", "trainer.max_steps=2", "trainer.device=cpu"]
    runner.train(*data, *QUIET, *small, directory="outputs/teacher")
    return Case(["experiment=student", *data, "optimizer.lr=1e-4"])


def dpo():
    save_gpt2()
    records = [{"prompt": f"{n} + {n}?", "chosen": f" {2 * n}", "rejected": " No" + "!" * (n % 3)} for n in range(30)]
    write_lines("pairs.jsonl", records)
    return Case(["model.name=gpt2", "data.path=pairs.jsonl", "data.context=32"])


def seq2seq():
    save_t5()
    sums()
    return Case(["model.name=t5", "data.path=sums.jsonl"])


PROJECTS = {
    "beta_vae": on_fashion("model.width=8"),
    "byol": on_fashion(),
    "dcgan": on_fashion("model.width=2"),
    "distillation": distillation,
    "dpo": dpo,
    "huggingface": huggingface,
    "own_model": lambda: Case(["--config-dir=conf", "model=mine", "data=mine"]),
    "seq2seq": seq2seq,
}


def test_every_example_has_a_case():
    assert {*PROJECTS, "notebook.ipynb", "README.md"} == {p.name for p in EXAMPLES.glob("[!._]*")} - {"outputs"}


@pytest.mark.parametrize("name", slow_but(PROJECTS, "dcgan"))
def test_an_example_trains_as_on_the_cpu(spawn, device, monkeypatch, name):
    shutil.copytree(EXAMPLES / name, name, ignore=shutil.ignore_patterns("outputs"))
    monkeypatch.chdir(name)
    case = PROJECTS[name]()
    for kind in (device, "cpu"):
        spawn(*case.on(kind), f"hydra.run.dir={kind}").wait(0)
    assert_trained_alike(device, "cpu", device, case.draws)


@pytest.mark.slow
def test_the_notebook_takes_the_device_and_learns(device, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    result = names["result"]
    assert record(result.directory)["provenance"]["devices"][0].startswith(device)
    assert result.metrics["val/accuracy"] > 0.9
    assert [row["class"] for row in result.predict(names["torch"].tensor([[0.1, 0.0], [2.0, 2.0]]))] == [0, 1]
