_target_: runner.models.gpt.GPT
vocab_size: auto
context: auto
width: 128
depth: 4
heads: 4
dropout: 0.0
