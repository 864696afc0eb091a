"""Direct preference optimisation, on JSON Lines whose records have "prompt", "chosen" and "rejected".

The last two are texts, or whole chats as lists of messages.
"""

import json

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from runner import Output

IGNORED = -100  # by cross_entropy


def pairs(path, tokenizer, context, split, val_share):
    """Each item is the chosen and the rejected text, as (tokens, the token after each). Only answers are scored."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    with open(path, encoding="utf-8") as file:
        records = [json.loads(line) for line in file if line.strip()]
    held_out = round(val_share * len(records))

    def encode(prompt, answer):
        if isinstance(answer, list):
            prompt = tokenizer.apply_chat_template(answer[:-1], add_generation_prompt=True, return_dict=False)
            answer = answer[-1]["content"]
        else:
            prompt = tokenizer(prompt)["input_ids"]
        answer = [*tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        tokens, labels = torch.tensor([prompt + answer, [IGNORED] * len(prompt) + answer])[:, : context + 1]
        return tokens[:-1], labels[1:]

    part = records[:held_out] if split == "val" else records[held_out:]
    return [(encode(r.get("prompt"), r["chosen"]), encode(r.get("prompt"), r["rejected"])) for r in part]


def collate(items):
    """A batch of the chosen texts, and one of the rejected. A causal model never looks at the padding to the right."""
    sides = (zip(*texts, strict=True) for texts in zip(*items, strict=True))
    return [
        (pad_sequence(tokens, batch_first=True), pad_sequence(targets, batch_first=True, padding_value=IGNORED))
        for tokens, targets in sides
    ]


def log_probability(model, tokens, targets):
    losses = F.cross_entropy(model(tokens).logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets).sum(1)


def preference(model, batch):
    chosen, rejected = batch
    return log_probability(model, *chosen) - log_probability(model, *rejected)


def loss(model, batch, run, beta):
    with torch.no_grad():
        if "reference" in run.frozen:
            reference = preference(run.frozen["reference"], batch)
        else:
            with run.adapter_off():
                reference = preference(model, batch)
    margins = beta * (preference(model, batch) - reference)
    metrics = {"margin": margins.mean(), "accuracy": (margins > 0).float().mean()}
    return Output({"loss": -F.logsigmoid(margins).mean()}, metrics)
