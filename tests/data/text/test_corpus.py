import json
import math
import random
from collections import Counter
from fractions import Fraction
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import runner
from runner.data.text import corpus_tokens as tokens
from runner.data.text.corpus import Corpus, HeldOut
from runner.loader.mixture import Mixture
from tests.support.corpora import CONTEXT, CORPUS, NOTING, SMALL_GPT, WEIGHTS, as_text, windows_of, write_corpus
from tests.support.kills import run_with_kills
from tests.support.runs import assert_same_run, callback, record, rows

SOURCES = {"low": {"files": "low/*"}, "up": {"files": "up/*", "field": "body"}}


@pytest.fixture(autouse=True)
def documents(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    return write_corpus()


def held_out(name):
    windows = HeldOut(SOURCES, name, context=CONTEXT, val_share=0.2)
    return chr(windows[0][0][0]) + "".join(as_text(following[following >= 0]) for _, following in windows)


def test_documents_are_packed_whole_and_each_is_on_one_side(documents, monkeypatch):
    monkeypatch.setattr(tokens, "_PART_BYTES", 1)  # Windows then cross entries of the cache.
    held = held_out("low").split("|")[:-1]
    assert held and held == [text for text in documents["low"] if text in held]
    stream = "".join(text + "|" for text in documents["low"] if text not in held)
    corpus = Corpus({"low": SOURCES["low"]}, context=CONTEXT, val_share=0.2)
    starts = range(0, len(stream) - CONTEXT, CONTEXT)
    expected = [(stream[start : start + CONTEXT], stream[start + 1 : start + CONTEXT + 1]) for start in starts]
    assert [tuple(map(as_text, item)) for item in corpus] == expected


def test_files_are_tokenised_once_and_again_when_they_change(monkeypatch):
    first, read, whole = Corpus(SOURCES, context=CONTEXT), [], tokens.read_records
    monkeypatch.setattr(tokens, "read_records", lambda path, *a, **k: read.append(path) or whole(path, *a, **k))
    assert Corpus(SOURCES, context=CONTEXT).content_digests() == first.content_digests() and not read
    Path("low/0.jsonl").write_text(Path("low/0.jsonl").read_text().replace("a", "b"))
    assert Corpus(SOURCES, context=CONTEXT).content_digests() != first.content_digests()
    assert {path.parent.name for path in read} == {"low"}


@pytest.mark.parametrize("seed", range(5))
def test_counts_follow_changing_weights_without_drift(seed):
    rng = np.random.default_rng(seed)
    sources, batch = int(rng.integers(2, 6)), int(rng.integers(1, 40))
    weights = np.repeat(rng.integers(0, 4, (48, sources)), 64, 0)
    weights[weights.sum(1) == 0, 0] = 1
    mixture = Mixture(lambda start, stop: weights[start:stop].astype(float), sources, batch)
    late = mixture.drawn_before(2500).copy()
    drawn = np.array([mixture.drawn_before(step) for step in range(3000)])
    taken = np.diff(drawn, axis=0)
    assert (drawn[2500] == late).all() and (taken >= 0).all() and (taken.sum(1) == batch).all()
    assert not taken[weights[:2999] == 0].any()
    exact = np.cumsum([[Fraction(batch * int(w), int(row.sum())) for w in row] for row in weights[:2999]], 0)
    assert np.abs(drawn[1:] - exact).max() < sources


def test_sources_are_mixed_exactly_and_no_window_comes_twice_in_a_pass(train):
    steps = windows_of(train(*NOTING, *WEIGHTS, "trainer.max_steps=40", base=CORPUS))
    assert all(sum(window.islower() for window in step) == 4 and len(step) == 6 for step in steps[:15])
    size = len(Corpus({"low": SOURCES["low"]}, context=CONTEXT, val_share=0.2))
    low = [window for step in steps for window in step if window.islower()]
    assert len(set(low[: size // 4 * 4])) == size // 4 * 4 and len(set(low)) == size < len(low)
    assert max(Counter(low).values()) == math.ceil(160 / size)


def test_a_weight_may_change_by_step(train):
    phases = "{phases:[{kind:constant,start:0,steps:3},{kind:constant,start:1}]}"
    weights = ["data.sources.low.weight=1", f"data.sources.up.weight={phases}"]
    steps = windows_of(train(*NOTING, *weights, "trainer.max_steps=5", base=CORPUS))
    assert [sum(window.isupper() for window in step) for step in steps] == [0, 0, 0, 3, 3]


def test_a_run_extended_with_other_weights_goes_on_where_each_source_was(train, cli):
    fading = "data.sources.up.weight={phases:[{kind:linear,start:4,end:0}]}"
    run = train(*NOTING, "data.sources.low.weight=1", fading, f"trainer.max_tokens={6 * 6 * CONTEXT}", base=CORPUS)
    cli("resume", run, f"trainer.max_tokens={9 * 6 * CONTEXT}")
    cli("resume", run, f"trainer.max_tokens={11 * 6 * CONTEXT + 1}", "data.sources.low.weight=0")
    steps = windows_of(run)
    assert len(steps) == 12 and len({window for step in steps for window in step}) == 72
    assert all(window.isupper() for step in steps[9:] for window in step)
    assert [row["tokens"] for row in rows(run, "tokens")] == [n * 6 * CONTEXT for n in (1, 6, 9, 12)]
    assert all(row["tokens_per_s"] == pytest.approx(6 * CONTEXT / row["time"]) for row in rows(run, "tokens"))


def test_each_source_has_the_perplexity_of_its_held_out_documents(train, cli):
    run = train("trainer.max_steps=3", base=CORPUS)
    model = runner.load(run).model

    def perplexity(text):
        stream = torch.tensor([256 if letter == "|" else ord(letter) for letter in text])
        logits = torch.cat([model(window[None])[0] for window in stream[:-1].split(CONTEXT)])
        return pytest.approx(F.cross_entropy(logits, stream[1:]).exp().item(), rel=1e-5)

    for name in SOURCES:
        assert record(run)["metrics"][f"val/{name}/perplexity"] == perplexity(held_out(name))
    assert json.loads(cli("eval", run).out.splitlines()[-1]).items() >= record(run)["metrics"].items()
    Path("new.jsonl").write_text('{"text": "some other words"}\n{"text": "and more"}\n')
    scored = json.loads(cli("eval", run, "--data", "new.jsonl").out.splitlines()[-1])
    assert scored["val/perplexity"] == perplexity("some other words|and more|")
    assert "training data" in cli("eval", run, "--data", "up").err  # which has a field of its own
    assert "could score samples that it trained on" in cli("eval", run, "data.val_share=0.5", code=2).err


def test_a_sources_weight_is_one_column_of_a_leaderboard(train, cli):
    runs = [train(*WEIGHTS, f"data.sources.up.weight={n}", "trainer.max_steps=1", base=CORPUS) for n in (1, 2)]
    assert list(cli("compare", *runs, "--json").json()[0]["config"]) == ["data.sources.up.weight"]


def test_plan_gives_each_sources_tokens_share_and_repeats(cli, documents):
    plan = [*CORPUS, *WEIGHTS, "data.val=null", "data.val_share=0", "trainer.max_steps=100"]
    low, up = cli("plan", *plan, "--json").json()["sources"]
    size = sum(len(text) + 1 for text in documents["low"])
    assert (low["tokens"], low["documents"], low["trained"]) == (size, 36, 400 * CONTEXT)
    assert (low["repeats"], up["share"]) == pytest.approx((400 / ((size - 1) // CONTEXT), 1 / 3))
    assert "66.7%" in cli("plan", *plan).out


@pytest.mark.slow
def test_the_windows_are_the_same_on_any_workers_and_ranks_also_across_a_resume(train, spawn):
    common = [*CORPUS, *NOTING, *WEIGHTS, "lr_policy=constant", "trainer.max_steps=3"]
    expected = windows_of(train("trainer.max_steps=9", base=common[:-1]))
    spawn(*common, "launcher.nproc=3", "hydra.run.dir=moved").wait(0)
    spawn("resume", "moved", "launcher.nproc=2", "loader.num_workers=2", "trainer.max_steps=6").wait(0)
    spawn("resume", "moved", "launcher.nproc=1", "trainer.max_steps=9").wait(0)
    assert windows_of("moved") == expected and len(expected) == 9


def test_a_run_killed_at_random_ends_with_the_unbroken_weights(train):
    config = [*CORPUS, *WEIGHTS, "trainer.max_steps=60", "checkpoint.every_steps=4", "log.period=7"]
    config += [callback("Census")]
    paced = [*config, "loader.num_workers=2", callback("Pace", seconds=0.02)]
    assert run_with_kills(paced, "killed", 1, random.Random(1), 2) == 2
    assert_same_run("killed", train(base=config))


def test_max_tokens_counts_the_short_batch_of_a_text(train):
    Path("text.txt").write_text("abcdefgh" * 10 + "i")  # 10 windows: batches of 6 and 4
    text = ["data=text", "data.path=text.txt", "data.context=8", "data.val=null", "data.val_share=0", "log.period=1"]
    run = train(*text, "trainer.max_tokens=81", base=SMALL_GPT)
    assert [row["tokens"] for row in rows(run, "tokens")] == [48, 80, 128]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.sources.low.weight=1"], "data.sources.up.weight is missing"),
        (["data.sources.low.weight=0", "data.sources.up.weight=0"], "every weight is 0 at step 0"),
        (["data.sources.low.wieght=1"], 'Did you mean "weight"'),
        (["data.sources.low.field=txt"], '0.jsonl, line 1 has no field "txt"'),
        (["data.sources.low.files=odd.jsonl"], 'odd.jsonl, line 2: "text" is null'),
        (["data.sources.low.files=none/*"], "data.sources.low.files: no file matches"),
        (["data.sources.low=null", "data.sources.up=null"], "data.sources is empty"),
        (["data.context=5000"], "too few for data.context=5000"),
        (["data.val_share=0"], "holds out none of the 36 documents"),
        (["sampler=balanced"], "the weights of data.sources decide"),
        (["data.folds=2", "data.fold=0"], "data.folds would cut documents"),
    ],
)
def test_a_corpus_that_cannot_work_is_refused(overrides, words, train):
    Path("odd.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    train(*overrides, base=CORPUS, code=2)
    assert words in train.result.err


def test_max_tokens_is_refused_for_data_without_tokens(train):
    train("trainer.max_tokens=1e6", code=2)
    assert "trainer.max_tokens needs batches of a known number of tokens" in train.result.err


def test_patterns_keep_their_meaning_where_the_run_changes_directory(train):
    moved = ["hydra.job.chdir=true", f"++hydra.job.env_set.XDG_CACHE_HOME={Path('cache').absolute()}"]
    assert_same_run(train("trainer.max_steps=2", *moved, base=CORPUS), train("trainer.max_steps=2", base=CORPUS))


def test_a_corpus_generates_text(train):
    run = train("trainer.max_steps=2", base=CORPUS)
    model, tokens = runner.load(run).model, list(b"abc")
    for _ in range(3):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    (row,) = runner.load(run).predict(text="abc", max_new_tokens=3)
    assert row["text"] == bytes(takewhile((256).__ne__, tokens[3:])).decode(errors="replace")
