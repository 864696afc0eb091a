import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from runner.models.gpt import GPT
from tests.support.runs import assert_same_run, callback, record, weights

TEXT = "the quick brown fox jumps över the lazy dog\n" * 50
BASE = ["experiment=text", "data.path=a.txt", "data.context=16", "model.width=16", "model.depth=1", "logger=none"]
BASE += ["model.dropout=0.1", "optimizer.lr=0.03", "trainer.threads=1"]


def test_perplexity_is_that_of_the_end_of_the_file_and_resume_is_exact(train, cli):
    Path("a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    run = train(callback("Trip", at=11), base=BASE, code=143)
    cli("resume", run)
    assert_same_run(run, train(base=BASE))
    alphabet = sorted(set(TEXT))
    model = GPT(len(alphabet), 16, width=16, depth=1).eval()
    model.load_state_dict(weights(run))
    windows = torch.tensor([alphabet.index(letter) for letter in TEXT[-220:]]).unfold(0, 17, 16)
    expected = math.exp(F.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:]).item())
    assert record(run)["metrics"]["val/perplexity"] == pytest.approx(expected, rel=1e-4) and expected < 5


def test_gpt_does_not_see_the_future():
    first, second = GPT(5, 4, width=8, heads=2)(torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2:], second[2:])


def test_data_for_another_task_is_refused(cli):
    Path("a.txt").write_text(TEXT)
    assert "task=language_model" in cli("data=text", "data.path=a.txt", code=2).err


def test_a_text_is_encoded_the_same_in_pieces(monkeypatch, tmp_path):
    from runner.data.text import characters as text

    words = "größer als 🙂 und kleiner\n" * 9
    (tmp_path / "t.txt").write_text(words)
    monkeypatch.setattr(text, "_CHUNK", 7)
    alphabet = sorted(set(words))
    for split, part in (("train", words[:112]), ("val", words[112:])):
        inputs, following = text.Characters("t.txt", split, context=5, val_share=113 / 225).tensors
        assert "".join(alphabet[token] for token in inputs.flatten()) == part[: inputs.numel()]
        assert "".join(alphabet[token] for token in following.flatten()) == part[1 : inputs.numel() + 1]
