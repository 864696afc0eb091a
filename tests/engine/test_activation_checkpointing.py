import copy
import pickle
import weakref
from pathlib import Path

import pytest
import timm
import torch
from torchvision.models import DenseNet
from transformers import LlamaConfig, LlamaForCausalLM

import runner
from runner.engine.activation_checkpointing.blocks import chosen_blocks
from runner.engine.activation_checkpointing.recompute import Recomputing
from runner.models.gpt import GPT
from runner.system.seeding import seed_everything
from tests.support.blocks import Stack
from tests.support.parts import Blobs
from tests.support.runs import TINY, assert_same_run, callback

STACK = ["model._target_=tests.support.blocks.Stack", "trainer.max_steps=6"]
AUTO = "trainer.activation_checkpointing=auto"
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 9}
MODELS = {
    "unruly": (lambda: Stack("Unruly"), "auto", (5, 16)),
    "a list that grows": (lambda: DenseNet(4, (3,), 4, drop_rate=0.2), r"denselayer\d$", (2, 3, 16, 16)),
    "layers in place": (lambda: timm.create_model("test_resnet"), r"act|conv|bn", (2, 3, 32, 32)),
    "timm": (lambda: timm.create_model("test_efficientnet", drop_path_rate=0.3), "auto", (2, 3, 32, 32)),
    "a cache": (lambda: LlamaForCausalLM(LlamaConfig(**SIZES, attention_dropout=0.2)), "auto", None),
}


def trained(model, shape=(5, 16), call=None):
    seed_everything(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        inputs = [torch.randn(shape) if shape else torch.randint(9, (2, 5)) for _ in range(2)]
        outputs = [(model if call is None else call)(each) for each in inputs]
        sum(getattr(output, "logits", output).square().mean() for output in outputs).backward()
        optimizer.step()
    return model.state_dict() | {"next draw": torch.rand(1)}


@pytest.mark.parametrize("name", MODELS)
def test_weights_and_buffers_are_those_of_the_plain_model(name, caplog):
    make, regex, shape = MODELS[name]
    plain = make()
    model = copy.deepcopy(plain)
    Recomputing(model, regex)
    torch.testing.assert_close(trained(model, shape), trained(plain, shape), atol=0, rtol=0)
    assert "keeps its activations" not in caplog.text


def test_far_fewer_activations_are_kept():
    def kept(model):
        storages = []

        class Watch(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                leaves = torch.utils._pytree.tree_leaves(result)
                storages.extend(weakref.ref(leaf.untyped_storage()) for leaf in leaves if torch.is_tensor(leaf))
                return result

        tokens = torch.randint(9, (16, 64))
        model(tokens).sum().backward()
        with Watch():
            loss = model(tokens).sum()
        assert loss.requires_grad
        return sum({s.data_ptr(): s.nbytes() for ref in storages if (s := ref()) is not None}.values())

    model, one = GPT(9, 64, width=16, depth=4), 16 * 64 * 16 * 4
    assert kept(model) > 4 * 16 * one  # A block keeps 16 tensors of its input's size.
    Recomputing(model, "auto")
    assert kept(model) < (4 + 3) * one  # Each block's input, and those of the last norm and the head.


def test_auto_takes_the_blocks_and_a_regex_the_outermost_matches():
    resnet = timm.create_model("test_resnet")
    assert list(chosen_blocks(resnet, "auto")) == [f"layer{stage}.0" for stage in range(1, 5)]
    assert list(chosen_blocks(resnet, "layer[12]")) == ["layer1", "layer2"]
    assert list(chosen_blocks(Stack(), "^blocks$")) == ["blocks.0", "blocks.1"]


@pytest.mark.parametrize(("value", "words"), [("auto", "no list"), ("neck", "backbone.N"), ("'('", "valid regex")])
def test_a_value_that_names_no_module_is_refused(train, value, words):
    train(f"trainer.activation_checkpointing={value}", code=2)
    assert words in train.result.err


def test_a_users_hooks_run_once(caplog):
    model, calls = Stack(), []
    Recomputing(model, "auto")
    for name in ("blocks.0", "blocks.1.wide"):
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model(torch.randn(4, 16)).sum().backward()
    assert calls == ["blocks.0", "blocks.1.wide"]
    assert "blocks.1 keeps its activations" in caplog.text and "blocks.0 keeps" not in caplog.text


def test_copies_and_exports_are_plain():
    model, inputs = Stack("Tame").eval(), torch.randn(4, 16)
    Recomputing(model, "auto")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.blocks[0].forward.__self__ is twin.blocks[0]
    assert torch.equal(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


@pytest.mark.parametrize("kind", ["Stateless", "Tame", "Unruly"])
def test_a_compiled_model_gives_the_same_whether_or_not_torch_can_trace_it(kind):
    plain = Stack(kind)
    model = copy.deepcopy(plain)
    Recomputing(model, "auto")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=kind == "Stateless")
    torch.testing.assert_close(trained(model, call=compiled), trained(plain))


@pytest.mark.parametrize("more", ["loader.batch_size=49", "trainer.precision=bf16 trainer.slices=2", "adapter=lora"])
def test_a_run_has_the_same_bits_and_may_change_its_mind_on_resume(train, cli, more):
    common = [*STACK, *more.split()]
    run = train(*common, AUTO, callback("Trip", at=3), code=143)
    assert "Recomputing 2 " in train.result.out + train.result.err
    cli("resume", run, "trainer.activation_checkpointing=null")
    assert_same_run(run, train(*common))


def test_a_given_model_is_left_as_it_was():
    model = Stack()
    runner.train(AUTO, "trainer.max_steps=2", "logger=none", model=model, train=Blobs(20))
    assert not any("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_have_the_same_bits(spawn, parallel):
    common = [*TINY, *STACK, "launcher.nproc=2", f"trainer.parallel={parallel}"]
    for command in [spawn(*common, *more, f"hydra.run.dir={name}") for name, more in (("a", [AUTO]), ("b", []))]:
        command.wait(0)
    assert_same_run(Path("a"), Path("b"))
