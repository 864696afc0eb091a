import pytest
import torch

from runner.errors import OLDEST, ConfigError
from runner.models.huggingface import huggingface_model, positions
from runner.tasks.language_model import LanguageModel
from tests.support.language import CAUSAL, save_bert, save_gpt2, save_tokenizer, sums
from tests.support.runs import ROOT, assert_close


def test_the_model_is_transformers_own_in_train_mode_and_single_precision():
    saved = save_gpt2(dtype=torch.bfloat16)
    model = huggingface_model("gpt2", task="language_model", dropout=0, config={"layer_norm_epsilon": 1e-3})
    assert type(model) is type(saved) and all(layer.training for layer in model.modules())
    assert_close(model.state_dict(), saved.float().state_dict(), 0)
    assert {layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)} == {0}
    assert model.transformer.ln_f.eps == 1e-3


def test_a_classifier_gets_a_head_for_the_datas_classes():
    save_bert()
    huggingface_model("bert", "SequenceClassification", classes=["a", "b"]).save_pretrained("two")
    assert huggingface_model("two", "SequenceClassification", classes=["a", "b", "c"]).classifier.out_features == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"kind": "CasualLM"}, 'Did you mean "CausalLM"'),
        ({"task": "auto"}, "model.kind: auto works only with"),
        ({"context": 65}, "more than the 64 positions"),
        ({"vocab_size": 262, "pretrained": False}, "knows 261 tokens"),
        ({"vocab_size": 257, "tokenizer": "bytes"}, "not those that gpt2 has learnt"),
        ({"vocab_size": 261, "tokenizer": "other"}, "not those that gpt2 has learnt"),
        ({"vocab_size": 60}, "not those that gpt2 has learnt"),
        ({"config": {"n_layers": 2}}, 'Did you mean "n_layer"'),
        ({"config": {"n_embd": 32}}, "has another size"),
        ({"name": "other"}, 'cannot load "other"'),
        ({"name": "bert"}, "is an encoder"),
    ],
)
def test_what_does_not_fit_is_refused(arguments, words):
    save_bert() if arguments.get("name") == "bert" else save_gpt2()
    save_tokenizer("other", merges=[("a", "b"), ("c", "d")])
    with pytest.raises(ConfigError, match=words):
        huggingface_model(**{"name": "gpt2", "task": "language_model"} | arguments)


def test_a_masked_model_is_no_language_model():
    save_bert()
    with pytest.raises(ConfigError, match="sees the tokens"):
        LanguageModel().prepare(huggingface_model("bert", "MaskedLM"), {})


def test_robertas_positions_start_after_its_padding_index():
    from transformers import RobertaConfig, RobertaModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    assert positions(RobertaModel(RobertaConfig(vocab_size=9, max_position_embeddings=514, **sizes))) == 512


def test_half_precision_logits_give_a_precise_loss():
    logits, targets = torch.zeros(4, 250, 7, dtype=torch.bfloat16), torch.zeros(4, 250, dtype=torch.long)
    task = LanguageModel()
    task.prepare(torch.nn.Identity(), {"tokenizer": "bytes"})
    loss = task(lambda _: logits, (targets, targets)).losses["loss"]
    assert float(loss) == pytest.approx(1.945910, abs=1e-5)  # log 7


@pytest.mark.parametrize(
    ("package", "version"), [("torch", "2.9.1+cpu"), ("transformers", "4.57.6"), ("peft", "0.9.0")]
)
def test_a_library_below_its_lower_bound_is_refused(train, monkeypatch, package, version):
    save_gpt2()
    pytest.importorskip("peft")  # It reads the versions as it is imported.
    monkeypatch.setattr(f"{package}.__version__", version)
    train("adapter=lora", base=[*CAUSAL, *sums()], code=2)
    assert f"needs {package} {OLDEST[package]} or later, and {version} is installed" in train.result.err


def test_the_bounds_that_are_checked_are_those_of_the_package():
    assert all(f'"{name}>={version}"' in (ROOT / "pyproject.toml").read_text() for name, version in OLDEST.items())
