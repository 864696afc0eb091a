"""Data in the form that transformers' collators take, and tiny models that return their own loss."""

import torch
from torch import nn

from tests.support.language import save_tokenizer

HERE = __name__
COLLATORS = {"TokenClassification": "TokenClassification", "MaskedLM": "LanguageModeling"}


def sentences(size, seed, tagged):
    """For `save_bert`'s words. A word's tag is its parity, and the frame has none."""
    draws, items = torch.Generator().manual_seed(seed), []
    for number in range(size):
        words = torch.randint(5, 9, (1 + number * 5 % 12,), generator=draws).tolist()
        items.append(
            {"input_ids": [2, *words, 3]} | ({"labels": [-100, *(w % 2 for w in words), -100]} if tagged else {})
        )
    return items


def on_bert(kind="TokenClassification"):
    """Overrides without spaces. `save_bert` writes the model."""
    tokenizer = "{_target_:transformers.AutoTokenizer.from_pretrained,_args_:[bert]}"
    sets = (f"{{_target_:{HERE}.sentences,size:{size},seed:{size},tagged:{kind != 'MaskedLM'}}}" for size in (40, 11))
    return [
        *("task=model_loss", "model=huggingface", "model.name=bert", f"model.kind={kind}", "~data"),
        *(f"+data.{split}={node}" for split, node in zip(("train", "val"), sets, strict=True)),
        f"+data.collate={{_target_:transformers.DataCollatorFor{COLLATORS[kind]},tokenizer:{tokenizer}}}",
    ]


def save_t5(folder="t5"):
    from transformers import T5Config, T5ForConditionalGeneration

    tokenizer = save_tokenizer(folder)
    tokenizer.pad_token = "<|turn|>"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    tokens = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), tokenizer.pad_token_id)
    config = T5Config(vocab_size=261, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0.0, **tokens)
    T5ForConditionalGeneration(config).save_pretrained(folder)


class Squares(nn.Module):
    """For items of (image, class). It returns nothing but its loss."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 1)

    def forward(self, images, classes):
        return (self.head(images.flatten(1))[:, 0] - classes).square().mean()
