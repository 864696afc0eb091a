"""Debian's fortunes as a table for experiment=text_classification, and simpler classifiers' scores on its split.

python fortunes_table.py fortunes.csv [--baselines]
"""

import argparse
import csv
import re
from collections import Counter
from pathlib import Path

FOLDER = Path("/usr/share/games/fortunes")
CLASSES = ("art", "computers", "education", "food", "law", "love", "politics", "science", "sports")


def fortunes() -> list[tuple[str, str]]:
    """A fortune's class is its file. One that comes twice is left out, as it could be on both sides of the split."""
    rows = [
        (" ".join(re.sub(".\b", "", text).split()), name)  # A backspace underlines.
        for name in CLASSES
        for text in (FOLDER / name).read_text(encoding="utf-8").split("\n%\n")
    ]
    counts = Counter(text for text, _ in rows)
    return [(text, name) for text, name in rows if text and counts[text] == 1]


def baselines(rows: list[tuple[str, str]], seed: int) -> None:
    from sklearn.dummy import DummyClassifier
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    from runner.data.splitting import split_indices

    train, val = ([rows[i] for i in split_indices(len(rows), 0.2, seed, side)] for side in ("train", "val"))
    words = make_pipeline(TfidfVectorizer(sublinear_tf=True), LinearSVC(random_state=0))
    for name, model in (("the commonest class", DummyClassifier()), ("TF-IDF and a linear SVM", words)):
        accuracy = model.fit(*zip(*train, strict=True)).score(*zip(*val, strict=True))
        print(f"{name}: accuracy {accuracy:.3f} on {len(val)} texts")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--baselines", action="store_true", help="needs scikit-learn")
    parser.add_argument("--seed", type=int, default=0, help="the run's, which cuts the split")
    options = parser.parse_args()
    table = fortunes()
    with options.output.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *table])
    print(f"{options.output}: {len(table)} texts in {len(CLASSES)} classes")
    if options.baselines:
        baselines(table, options.seed)
