"""Write instructions from Python's own library: a function's signature, and the first sentence of its docstring.

python docstrings.py docstrings.jsonl
"""

import argparse
import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo"}


def examples(library: Path) -> Iterator[tuple[str, str]]:
    for file in sorted(library.rglob("*.py")):
        if LEFT_OUT.intersection(file.relative_to(library).parts):
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                prompt = f"def {node.name}({ast.unparse(node.args)}):"
                if summary.endswith(".") and ". " not in summary and len(summary) <= 100 and len(prompt) <= 80:
                    yield prompt, summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    # Each answer once, so that validation has none that training has seen.
    prompts = {answer: prompt for prompt, answer in examples(Path(sysconfig.get_path("stdlib")))}
    with output.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for answer, prompt in prompts.items())
    print(f"{output}: {len(prompts)} examples")
