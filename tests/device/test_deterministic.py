"""Under `trainer.deterministic=true`, no built-in model or task runs an operation that CUDA would refuse."""

import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from runner.models.zoo import torchvision_model
from runner.tasks.classification import Classification
from runner.tasks.labels import cross_entropy
from runner.tasks.multilabel import Multilabel
from runner.tasks.segmentation import Segmentation
from tests.support import language
from tests.support.boxes import voc_object, write_voc
from tests.support.dispatched import Dispatched
from tests.support.runs import ROOT, TINY

# What the docstring of `torch.use_deterministic_algorithms` says will raise, and the operations behind each.
REFUSED = {
    "AvgPool3d": "avg_pool3d_backward",
    "AdaptiveAvgPool2d": "_adaptive_avg_pool2d_backward",
    "AdaptiveAvgPool3d": "_adaptive_avg_pool3d_backward",
    "AdaptiveMaxPool2d": "adaptive_max_pool2d_backward",
    "FractionalMaxPool2d": "fractional_max_pool2d_backward",
    "FractionalMaxPool3d": "fractional_max_pool3d_backward",
    "MaxUnpool1d": "max_unpool2d",
    "MaxUnpool2d": "max_unpool2d",
    "MaxUnpool3d": "max_unpool3d",
    "interpolate": r"_?upsample_(linear1d|bilinear2d|bicubic2d|trilinear3d)(_aa)?_backward",
    "ReflectionPad1d": "reflection_pad1d_backward",
    "ReflectionPad2d": "reflection_pad2d_backward",
    "ReflectionPad3d": "reflection_pad3d_backward",
    "NLLLoss": "nll_loss2d_forward",
    "CTCLoss": "_ctc_loss_backward",
    "EmbeddingBag": r"_embedding_bag\w*_backward",
    "put_": "put_?",
    "histc": "histc",
    "bincount": "bincount",
    "median": "(nan)?median",
    "grid_sample": r"grid_sampler_\dd_backward",
    "scatter_reduce": "scatter_reduce_?",
    "cumsum": "cumsum_?",  # These two are listed by older versions of torch.
    "kthvalue": "kthvalue",
    "resize_": "resize_",
}
# Those that raise only with some arguments.
ONLY_IF = {
    "nll_loss2d_forward": lambda given: given["reduction"] != 0,
    "bincount": lambda given: given.get("weights") is not None,
    "median": lambda given: "dim" in given,
    "scatter_reduce": lambda given: given["reduce"] == "prod",
    "cumsum": lambda given: given["self"].is_floating_point(),
    "resize_": lambda given: given["self"].is_quantized,
}
QUICK = ["loader.batch_size=2", "loader.num_workers=0", "trainer.max_steps=2", "trainer.threads=1", "logger=none"]


@contextmanager
def refused_operations():
    found, seen = set(), set()

    def see(name, given, _):
        if any(torch.is_tensor(value) and not value.is_cpu for value in given.values()):
            seen.add(name)
            if re.fullmatch("|".join(REFUSED.values()), name) and ONLY_IF.get(name, bool)(given):
                found.add(name)

    with Dispatched(see):
        yield found
    assert any("backward" in name for name in seen)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_table_has_all_that_torch_lists():
    listed = torch.use_deterministic_algorithms.__doc__.partition("operations will throw a")[2].partition(
        "In addition"
    )[0]
    names = set(re.findall(r"\* :\w+:`torch[\w.]*\.(\w+)`", listed))
    assert len(names) > 15 and names <= REFUSED.keys()


def test_the_recording_finds_them_in_both_passes(device):
    logits = torch.randn(2, 3, 5, 5, device=device, requires_grad=True)
    with refused_operations() as found:
        F.cross_entropy(F.adaptive_avg_pool2d(logits, 2), torch.zeros(2, 2, 2, device=device).long()).backward()
    assert found == {"nll_loss2d_forward", "_adaptive_avg_pool2d_backward"}


def images():
    for index in range(10):
        Path("set", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (25 * index, 0, 0)).save(f"set/{index % 2}/{index}.png")
    return ["data=image_folder", "data.root=set", "data.size=32", "model.pretrained=false"]


def masks():
    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for index in range(10):
        values = np.random.RandomState(index).choice([0, 1, 2, 255], (16, 16)).astype(np.uint8)
        Image.fromarray(values).convert("RGB").save(f"set/images/{index}.png")
        Image.fromarray(values).save(f"set/masks/{index}.png")
    return ["task=segmentation", "model=unet", "model.channels=[4,4]", "data=masks", "data.root=set", "data.size=16"]


def boxes():
    for index in range(5):
        write_voc(str(index), [voc_object("red", (8, 8, 30, 30))], Image.new("RGB", (64, 64)))
    model = ["model.name=resnet18", "model.pretrained=false", "model.stages=2", "model.anchor_sizes=[8,16,32]"]
    sizes = {"min_size": 32, "max_size": 32, "box_batch_size_per_image": 4, "rpn_post_nms_top_n_test": 4}
    small = [f"++model.{key}={value}" for key, value in sizes.items()]
    return ["task=detection", "model=faster_rcnn", "data=voc", "data.root=voc", "optimizer.lr=1e-5", *model, *small]


def table():
    Path("table.csv").write_text("x,kind,y\n" + "".join(f"{n / 7},{'ab'[n % 2]},{n / 3}\n" for n in range(20)))
    return ["experiment=table", "data.path=table.csv", "data.target=y"]


def causal():
    language.save_gpt2()
    return [*language.CAUSAL, *language.sums(), "adapter=lora"]


def reviews():
    language.save_bert()
    return [*language.reviews(), "model.name=bert"]


# By the built-in model that they train.
RUNS = {
    "mlp": table,
    "cnn": lambda: ["model=cnn", "model.channels=[4]", "model.batch_norm=true", "task.label_smoothing=0.1"],
    "unet": masks,
    "unet with weights": lambda: [*masks(), "task.class_weights=balanced", "task.label_smoothing=0.1"],
    "gpt": lambda: [*language.GPT, *language.sums()],
    "huggingface": causal,
    "huggingface classifier": reviews,
    "timm": lambda: [*images(), "model=timm", "model.name=test_resnet"],
    "torchvision": lambda: [*images(), "model=torchvision", "model.name=squeezenet1_1"],
    "faster_rcnn": boxes,
    "mixing": lambda: [*TINY, "task.mixup=0.5", "task.cutmix=0.5"],
}


def test_every_built_in_model_has_a_run():
    assert {file.stem for file in ROOT.glob("conf/model/*.yaml")} <= RUNS.keys()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_none(train, device, name):
    base = [*RUNS[name](), *QUICK, "trainer.val_batches=1", "trainer.deterministic=true", f"trainer.device={device}"]
    with refused_operations() as found:
        train(base=base)
    assert not found


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        (Classification(), torch.ones(2, 3, 3).long()),
        (Classification(ignore_label=0), torch.ones(2, 3, 3).long()),
        (Segmentation(), torch.ones(2, 6, 6).long()),
        (Multilabel(), torch.ones(2, 18)),
    ],
    ids=["a class for each position", "some ignored", "masks larger than the logits", "multilabel"],
)
def test_a_task_has_none_with_other_shapes(device, deterministic, task, labels):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten() if labels.ndim == 2 else nn.ReLU()).to(device)
    batch = torch.randn(2, 1, 3, 3).to(device), labels.to(device)
    with refused_operations() as found:
        task(model, batch).losses["loss"].backward()
    assert not found


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weights", [None, torch.tensor([0.5, 2.0, 1.0])])
def test_the_loss_for_each_pixel_is_torchs(device, deterministic, reduction, weights):
    logits, labels = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(3, (2, 4, 5))
    labels[0, 0] = -100
    expected = F.cross_entropy(logits, labels, weights, reduction=reduction, label_smoothing=0.1)
    assert torch.equal(cross_entropy(logits, labels, weights, 0.1, reduction), expected)  # as stored runs have it
    there = logits.detach().to(device).requires_grad_()
    found = cross_entropy(there, labels.to(device), weights if weights is None else weights.to(device), 0.1, reduction)
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(torch.autograd.grad(found, there)[0].cpu(), torch.autograd.grad(expected, logits)[0])


@pytest.mark.parametrize(("name", "size"), [("alexnet", 6), ("vgg11", 7)])
def test_torchvisions_adaptive_pooling_has_none_and_its_values(device, deterministic, name, size):
    with torch.device("meta"):
        pool = torchvision_model(name, 2, pretrained=False).avgpool
    features = torch.randn(2, 3, 4, 17)
    with refused_operations() as found:
        pooled = pool(features.to(device).requires_grad_())
        pooled.relu().sum().backward()
    assert not found
    torch.testing.assert_close(pooled.cpu(), F.adaptive_avg_pool2d(features, size))
