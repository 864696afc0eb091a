import math

import torch

from benchmarks import gpu_check, records


def test_the_gpu_checks_suites_run_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr("benchmarks.race.in_a_process", lambda contender, work, deadline: contender(work))
    gpu_check.tables("cpu", 1, None, tiny=True)
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    rows = [cells for cells in lines if " to " in cells[2]]
    assert len(rows) == 12 and {"Trainer", "Lightning", "runner, compiled"} < {cells[0].strip() for cells in rows}
    assert all(float(cells[3]) >= 0 and math.isfinite(float(cells[4])) for cells in rows)


def test_the_gpu_check_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main() == 2 and "needs a CUDA device" in capsys.readouterr().err


def test_a_replay_takes_the_steps_since_its_checkpoint_and_at_most_20_more():
    for _, since, taken, _ in records.replay_counts(100, 40, (40, 43, 79)):
        assert since < taken <= since + 20
