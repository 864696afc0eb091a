# A small GPT, trained from scratch. [format 1]
_target_: runner.models.gpt.GPT
vocab_size: auto  # The number of different tokens. auto takes it from the training data. [a whole number, or auto]
context: auto  # The most tokens in one input. auto takes it from the training data. [a whole number, or auto]
width: 128  # The width of the embeddings and of each block.
depth: 4  # The number of transformer blocks.
heads: 4  # The number of attention heads in each block.
dropout: 0.0  # The dropout rate.
