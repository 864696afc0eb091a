"""The options of the first release. A newer built-in one gives way to a user's of its name, which was there first."""

_RELEASED = {
    "data": "cifar10 coco csv digits fashion_mnist image_folder mnist text voc",
    "experiment": "bccd fashion_mnist fashion_mnist_best finetune table text",
    "freezer": "backbone dynamic none siamfcpp",
    "launcher": "torchrun",
    "loader": "default in_memory multi_epoch",
    "logger": "mlflow none tensorboard wandb",
    "lr_multiplier": "backbone none rules siamfcpp",
    "lr_policy": "constant exponential linear multistep phases plateau siamfcpp step steps_with_lrs warmup_cosine",
    "model": "cnn faster_rcnn gpt mlp timm torchvision",
    "optimizer": "adam adamw rmsprop sgd",
    "task": "classification detection language_model regression",
}


def is_newer(path: str) -> bool:
    """`path` is group/option."""
    group, _, option = path.removesuffix(".yaml").partition("/")
    return bool(option) and group != "hydra" and option not in _RELEASED.get(group, "").split()
