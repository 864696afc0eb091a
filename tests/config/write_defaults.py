"""Writes the plain keys of runner/config/settings.py into conf/. Run it after you add or change one."""

import json
import re

import yaml

from runner.config.options import CONF
from runner.config.settings import KEYS, SECTIONS
from runner.config.tree import put

MARK = "# Written from runner/config/settings.py, which declares these keys.\n"
OF_GROUPS = ("adapter", "sampler", "launcher")  # Their options' files hold them.


def lines(tree, order, prefix="", depth=0):
    """The keys stay in the file's `order`, which is that of `--cfg job`. New ones go last."""
    for name in [*(name for name in order if name in tree), *(name for name in tree if name not in order)]:
        key, value = prefix + name, tree[name]
        comment = f"  # {KEYS[key].help}" if key in KEYS else ""
        if isinstance(value, dict) and value:
            yield "\n" * (not prefix) + f"{'  ' * depth}{name}:{comment}\n"
            yield from lines(value, order.get(name, {}), f"{key}.", depth + 1)
        else:
            yield (
                "\n" * (not prefix and value == {})
                + f"{'  ' * depth}{name}: {json.dumps(value).replace(chr(34), '')}{comment}\n"
            )


def files():
    """Each file with the text that it should have."""
    tree = {}
    for name, key in KEYS.items():
        if name not in SECTIONS:
            put(tree, name, key.default)
    for path, keys, prefix in (
        (CONF / "config.yaml", {name: value for name, value in tree.items() if name not in OF_GROUPS}, ""),
        (CONF / "launcher/torchrun.yaml", tree["launcher"], "launcher."),
    ):
        head, old, tail = re.fullmatch(f"(?s)(.*{MARK})(.*?)(\nhydra:.*|)", path.read_text()).groups()
        yield path, head + "".join(lines(keys, yaml.safe_load(old), prefix)) + tail


if __name__ == "__main__":
    for path, text in list(files()):
        path.write_text(text)
