"""Models and callbacks for the tests of adapters."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.parts import Net


class Encoder(nn.Module):
    """In eval mode, torch's layer reads the weights of its linear layers without calling them."""

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(width=4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.layer(images[:, 0]).flatten(1))


class Reading(Net):
    def forward(self, images):
        return self.head(F.linear(images.flatten(1), self.backbone[1].weight))


class Nudge:
    """Changes a frozen weight in a way that autograd does not see."""

    def after_step(self, run):
        if run.step == 4:
            run.model.backbone[1].bias.data.add_(0.5)


def tiny_folder(folder, kind):
    """A model with a tokenizer of letters, as if from the hub."""
    import transformers
    from tokenizers import Tokenizer, models

    vocabulary = {letter: number for number, letter in enumerate(["<end>", *map(chr, range(10, 127))])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), eos_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(5)
    if kind == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(vocabulary), **sizes))
    else:
        sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}
        model = transformers.DistilBertModel(transformers.DistilBertConfig(vocab_size=len(vocabulary), **sizes))
    model.save_pretrained(folder)
    return folder


class Texts:
    def __init__(self, tokenizer):
        self.tokenizer, self.tokens = (
            tokenizer,
            torch.randint(1, 99, (24, 6), generator=torch.Generator().manual_seed(0)),
        )

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "label": index % 3}

    def facts(self):
        return {"task": "classification", "classes": ["ant", "bee", "cow"], "tokenizer": self.tokenizer}
