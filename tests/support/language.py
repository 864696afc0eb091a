"""Tiny Hugging Face models and tokenizers in folders, and collate functions of a user's own."""

import json
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

QUICK = ["trainer.threads=1", "trainer.device=cpu", "logger=none", "loader.num_workers=0", "optimizer=adamw"]
GPT = [*QUICK, "task=language_model", "model=gpt", "model.width=16", "model.depth=1", "model.heads=2"]
CAUSAL = [*QUICK, "task=language_model", "model=huggingface", "model.name=gpt2"]
CHAT = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def sums(path="sums.jsonl", count=20):
    write_lines(path, [{"prompt": f"{n} + {n}?", "answer": "It is " * (n % 3) + str(2 * n)} for n in range(count)])
    return ["data=instructions", f"data.path={path}", "data.context=64"]


def save_tokenizer(folder, template=None, merges=(("Ċ", "Ċ"), ("i", "s"))):
    """Bytes, in which two line breaks are one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, list(merges)))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|end|>", "<|turn|>", "<|done|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_gpt2(folder="gpt2", template=None, dtype=torch.float32, positions=64):
    from transformers import GPT2Config, GPT2LMHeadModel

    end = save_tokenizer(folder, template).eos_token_id
    torch.manual_seed(0)
    sizes = {"vocab_size": 261, "n_positions": positions, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=end, eos_token_id=end, initializer_range=0.5))
    model.to(dtype).save_pretrained(folder)
    return model.eval()


def causal_model(kind="llama", **settings):
    """Any of transformers' causal models, with large weights, so that a mistake shows in the loss."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 261, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    ends = {"bos_token_id": 258, "eos_token_id": 258, "pad_token_id": None}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | ends | settings))


def save_bert(folder="bert"):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=9, max_position_embeddings=16, **sizes)).save_pretrained(folder)


def reviews(path="reviews.csv", count=30):
    rows = [f"{'very ' * (n % 5)}{('good', 'bad')[n % 2]} film,{('up', 'down')[n % 2]}\n" for n in range(count)]
    Path(path).write_text("text,label\n" + "".join(rows))
    return ["experiment=text_classification", *QUICK, f"data.path={path}", "data.context=16"]


def by_length(items):
    """Texts as numbers, the longest first."""
    items = sorted(items, key=lambda item: -len(item[0]))
    rows = [torch.tensor([ord(letter) % 8 + 1 for letter in text]) for text, _ in items]
    return pad_sequence(rows, batch_first=True), torch.tensor([label for _, label in items])


def negated(items):
    return -torch.stack([x for x, _ in items]), torch.tensor([int(y) for _, y in items])
