"""How long a table takes from its file to its training and validation sets, and how much memory beyond the imports."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

_MOST_REPEATS = 3


def write_mixed(path: Path, rows: int) -> None:
    """Ten columns: six of decimals, one of whole numbers, two of categories, and the target."""
    import polars as pl

    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(0, 10**n, rows).round(4) for n in range(6)} | {"count": rng.integers(0, 5000, rows)}
    texts = {name: f"{name} " + pl.Series(rng.integers(0, 12, rows)).cast(pl.String) for name in ("shop", "kind")}
    pl.DataFrame({**columns, **texts, "y": rng.normal(100, 20, rows).round(2)}).write_csv(path)


def write_categories(path: Path, rows: int) -> None:
    import polars as pl

    rng = np.random.default_rng(0)
    towns = "town" + pl.Series(rng.integers(0, 900, rows)).cast(pl.String)
    pl.DataFrame({"town": towns, "x": rng.random(rows).round(4), "y": rng.random(rows).round(3)}).write_csv(path)


def measure(path: Path, is_ours: bool) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and extra MB at the peak. It needs Linux, and a process of its own."""
    import polars as pl

    from runner.data.tables.table import Table

    import_module("charset_normalizer")
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, start, cpu = _peak(), time.perf_counter(), time.process_time()
    if is_ours:
        train = Table(str(path), "y", "train", "number", header=None, dates="numbers", ids="drop", exact_targets=True)
        Table(str(path), "y", "val", "number", columns=train.columns, exact_targets=True)
    else:
        pl.read_csv(path)
    return time.perf_counter() - start, time.process_time() - cpu, _peak() - before


def tables(repeats: int, scales: tuple[int, ...] = (1, 10)) -> None:
    print("| table | rows | file, MB | reader | seconds | of CPU | extra memory, MB |\n|---|---|---|---|---|---|---|")
    kinds = (("ten columns", write_mixed, 1_000_000), ("900 categories", write_categories, 490_000))
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, write, rows in kinds:
            for scale in scales:
                fresh.submit(write, path, rows * scale).result()
                for reader in ("Polars alone", "runner"):
                    count = min(repeats, _MOST_REPEATS)
                    runs = [fresh.submit(measure, path, reader == "runner").result() for _ in range(count)]
                    seconds, cpu, memory = map(statistics.median, zip(*runs, strict=True))
                    table = f"{name} | {rows * scale:,} | {path.stat().st_size / 1e6:.0f}"
                    print(f"| {table} | {reader} | {seconds:.2f} | {cpu:.2f} | {memory:.0f} |", flush=True)


def _peak() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
