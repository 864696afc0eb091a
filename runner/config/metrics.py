"""Whether a lower or a higher value of a metric is better, where its name tells."""

import re

_WORDS = {
    "min": {"loss", "err", "error", "mse", "rmse", "mae", "nll", "perplexity", "time", "mem"},
    "max": {"acc", "accuracy", "f1", "auc", "map", "iou", "miou", "r2", "precision", "recall", "dice"},
}


def guess_mode(metric: str) -> str | None:
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    words |= {word.rstrip("0123456789") for word in words}
    modes = [mode for mode, known in _WORDS.items() if words & known]
    return "min" if "loss" in words else modes[0] if len(modes) == 1 else None
