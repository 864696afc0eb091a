"""A JSON Lines file of prompts and answers, as the items that transformers' DataCollatorForSeq2Seq takes."""

import json
from pathlib import Path

from transformers import AutoTokenizer


def read(path: str, tokenizer: str, context: int, split: str) -> list[dict[str, list[int]]]:
    """Every tenth record is for validation."""
    encode = AutoTokenizer.from_pretrained(tokenizer)
    with Path(path).open(encoding="utf-8") as file:
        records = [json.loads(line) for line in file if line.strip()]
    return [
        dict(encode(record["prompt"], text_target=record["answer"], truncation=True, max_length=context))
        for number, record in enumerate(records)
        if (number % 10 == 0) == (split == "val")
    ]
