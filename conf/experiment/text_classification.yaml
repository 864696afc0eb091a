# @package _global_
# A small pretrained encoder on a table of texts and classes. Give data.path, and data.text and data.target if need be. [format 3]
defaults:
  - override /model: huggingface
  - override /data: text_table
  - override /optimizer: adamw
  - override /sampler: by_length

model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  context: 128
optimizer:
  lr: 2e-4  # suits this small encoder; one of BERT's size needs about 3e-5
  no_decay: true
lr_policy:
  warmup_share: 0.1
loader:
  batch_size: 16
trainer:
  epochs: 3
  clip_grad_norm: 1.0
