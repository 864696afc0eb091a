"""Start tokens, and windows whose documents are kept apart."""

from pathlib import Path

import pytest

from runner.data.text.corpus import Corpus, HeldOut
from runner.errors import ConfigError
from tests.support.corpora import SMALL_GPT
from tests.support.runs import record

SOURCES = {"a": {"files": "a.txt"}}
VOCABULARY = {"<s>": 0, "</s>": 1, "<unk>": 2, "a": 3, "b": 4, "c": 5}
_ = -100


@pytest.fixture(autouse=True)
def documents(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("a.txt").write_text("a b\nc\nb b a c\n")


def tokenizer(frame, bos="<s>"):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "<unk>"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    own.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, bos_token=bos, eos_token="</s>").save_pretrained("words")
    return "words"


def listed(dataset):
    return [[field.tolist() for field in (item.values() if isinstance(item, dict) else item)] for item in dataset]


def test_positions_restart_with_each_window_and_document():
    name = tokenizer("$A")
    corpus = Corpus(SOURCES, name, 4, 0, mask_documents=True)
    expected = [[[3, 4, 1, 5], [0, 1, 2, 0], [4, 1, _, 1]], [[1, 4, 4, 3], [0, 0, 1, 2], [_, 4, 3, 5]]]
    assert listed(corpus) == expected and list(corpus[0]) == ["input_ids", "position_ids", "targets"]
    held_out = HeldOut(SOURCES, "a", name, 4, 1, mask_documents=True)
    assert listed(held_out) == [*expected, [[5, 0, 0, 0], [0, 1, 2, 3], [1, _, _, _]]]
    assert corpus.facts()["packed"] is held_out.facts()["packed"] is True
    assert corpus.origin(0) == {"source": "a", "text": "a b c"}
    assert corpus.content_digests() != Corpus(SOURCES, name, 4, 0).content_digests()


@pytest.mark.parametrize("bos", ["<s>", "</s>"])
def test_documents_begin_with_the_start_token_which_is_never_a_target(bos):
    name, s = tokenizer(f"{bos} $A", bos), VOCABULARY[bos]
    tokens, targets = [[s, 3, 4, 1, s, 5], [1, s, 4, 4, 3, 5]], [[3, 4, 1, _, 5, 1], [_, 4, 4, 3, 5, 1]]
    plain, masked = (Corpus(SOURCES, name, 6, 0, "auto", mask) for mask in (False, True))
    assert listed(plain) == listed(HeldOut(SOURCES, "a", name, 6, 1, bos=True))
    assert listed(plain) == list(map(list, zip(tokens, targets, strict=True)))
    positions = [[0, 1, 2, 3, 0, 1], [0, 0, 1, 2, 3, 4]]
    assert listed(masked) == list(map(list, zip(tokens, positions, targets, strict=True)))
    assert plain.facts()["bos"] == s and "packed" not in plain.facts()
    stored = Corpus(SOURCES, name, 6, 0)  # An older run's config has no such argument.
    assert listed(stored) == [[[3, 4, 1, 5, 1, 4], [4, 1, 5, 1, 4, 4]]] and "bos" not in stored.facts()


@pytest.mark.parametrize("frame", ["$A", "$A </s>", None])
def test_a_tokenizer_that_adds_no_start_token_keeps_its_tokens(frame):
    name = tokenizer(frame) if frame else "bytes"
    new, old = (Corpus(SOURCES, name, 4, 0, bos) for bos in ("auto", False))
    assert (listed(new), new.content_digests(), new.facts()) == (listed(old), old.content_digests(), old.facts())
    with pytest.raises(ConfigError, match=r"data\.bos=true, but"):
        Corpus(SOURCES, name, 4, 0, True)


def test_a_new_run_has_start_tokens_and_keeps_them(train, cli):
    Path("a.txt").write_text("a b c\n" * 20)
    data = ["data=corpus", "data.sources.a.files=a.txt", "data.context=4", "data.val=null", "data.val_share=0"]
    run = train(*data, f"data.tokenizer={tokenizer('<s> $A')}", "trainer.max_steps=1", base=SMALL_GPT)
    assert record(run)["facts"]["bos"] == 0
    assert "data.bos cannot change" in cli("resume", run, "trainer.max_steps=2", "data.bos=false", code=2).err
