"""Small stand-ins for the files that the manual's commands name. A page asks for them with `<!-- files: NAME -->`."""

import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import language
from tests.support.samples import write_folder


def _write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(text.encode()) if path.endswith(".gz") else text.encode())


def _lines(path, records):
    _write(path, "".join(json.dumps(record) + "\n" for record in records))


def _picture(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def _noise(seed):
    return np.random.default_rng(seed).integers(100, size=(32, 32, 3))


def pets():
    for n in range(20):
        _picture(f"pets/{('cat', 'dog')[n % 2]}/{n}.jpg", _noise(n) + 150 * (n % 2))
    _picture("new_photos/0.jpg", _noise(20))


def leaves():
    for n in range(20):
        _picture(f"leaves/{n}.jpg", _noise(n))
    _write("leaves/labels.csv", "file,label\n" + "".join(f"{n}.jpg,{('healthy', 'rust')[n % 2]}\n" for n in range(20)))


def roads():
    for n in range(10):
        mask = np.zeros((32, 32), int)
        mask[:, n : n + 12] = 1
        _picture(f"roads/images/{n}.jpg", _noise(n) + 150 * mask[..., None])
        _picture(f"roads/masks/{n}.png", mask)


def signs():
    _write("signs/data.yaml", "train: images/train\nval: images/val\nnames: [stop, yield]\n")
    for n in range(6):
        split = "train" if n < 4 else "val"
        _picture(f"signs/images/{split}/{n}.jpg", _noise(n))
        _write(f"signs/labels/{split}/{n}.txt", f"{n % 2} 0.5 0.5 0.9 0.9\n")
    _picture("street.jpg", _noise(6))


def houses():
    rng, rows = np.random.default_rng(0), []
    for n in range(100):
        area, rooms, district = rng.integers(40, 200), rng.integers(1, 6), ("north", "south", "centre")[n % 3]
        rows.append(f"{area},{rooms},{district},{2015 + n % 10}-{1 + n % 12:02}-15,{3000 * area + 5000 * rooms}\n")
    _write("houses.csv", "area,rooms,district,sold,price\n" + "".join(rows))
    _write("new_houses.csv", "area,rooms,district,sold\n85,3,north,2024-06-15\n")


def payments():
    values = np.random.default_rng(0).uniform(1, 24, size=(200, 2)).round(1)
    rows = [f"{amount},{hour},{'no' if n % 10 else 'yes'}\n" for n, (amount, hour) in enumerate(values)]
    _write("payments.csv", "amount,hour,fraud\n" + "".join(rows))


def corpus():
    _lines("web/0.jsonl.gz", [{"text": f"This is page {n} of the web."} for n in range(1000)])
    _lines("news/0.jsonl", [{"text": f"These are the news of day {n}."} for n in range(1000)])


def rows():
    points = np.random.default_rng(0).normal(size=(3, 64, 4)).round(3).tolist()
    for name, part in zip(("train-0", "train-1", "val-0"), points, strict=True):
        _lines(f"rows/{name}.jsonl.gz", [{"features": point, "label": int(sum(point) > 0)} for point in part])


FILES = {
    "photos": lambda: write_folder("photos"),
    "book.txt": lambda: _write("book.txt", "It was the best of times, it was the worst of times.\n" * 200),
    "houses.csv": houses,
    "payments.csv": payments,
    "reviews.csv": language.reviews,
    "answers.jsonl": lambda: language.sums("answers.jsonl"),
    # transformers takes a folder before a model of that name on the hub, so these tiny ones need no network.
    "distilgpt2": lambda: language.save_gpt2("distilbert/distilgpt2"),
    "MiniLM": lambda: language.save_bert("sentence-transformers/all-MiniLM-L6-v2"),
} | {make.__name__: make for make in (pets, leaves, roads, signs, corpus, rows)}
