# @package _global_
# A small GPT on the characters of a text file. Give data.path. [format 1]
defaults:
  - override /task: language_model
  - override /model: gpt
  - override /data: text
  - override /optimizer: adamw

data:
  context: 64
optimizer:
  lr: 3e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  no_decay: true
lr_policy:
  warmup_share: 0.15
loader:
  batch_size: 16
trainer:
  epochs: 5
  clip_grad_norm: 1.0
