# @package _global_
# A small GPT from scratch, on a mix of text. Give data.sources.<name>.files for each source. [format 3]
defaults:
  - override /task: language_model
  - override /model: gpt
  - override /data: corpus
  - override /optimizer: adamw
  - override /lr_policy: wsd

data:
  context: 128
  val_tokens: 50_000
optimizer:
  lr: 3e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  no_decay: true
loader:
  batch_size: 16
trainer:
  max_tokens: 4_000_000
  val_every_steps: 500
  clip_grad_norm: 1.0
