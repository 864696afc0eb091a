# @package _global_
# LoRA on a pretrained language model, with the loss on the answers. Give data.path. [format 3]
defaults:
  - override /task: language_model
  - override /model: huggingface
  - override /adapter: lora
  - override /data: instructions
  - override /optimizer: adamw

model:
  name: distilbert/distilgpt2
optimizer:
  lr: 2e-3
  weight_decay: 0.0
lr_policy:
  warmup_share: 0.1
loader:
  batch_size: 8
trainer:
  epochs: 1
  clip_grad_norm: 1.0
