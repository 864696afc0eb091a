# @package _global_
defaults:
  - override /task: language_model
  - override /model: causal_lm
  - override /data: tokens
  - override /optimizer: adamw

optimizer:
  lr: 1e-4
  no_decay: true
loader:
  batch_size: 4
trainer:
  epochs: 1
  clip_grad_norm: 1.0
