# @package _global_
# Two stages of two convolutions with batch norm, and light augmentation. [format 1]
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /optimizer: sgd

model:
  channels: [24, 48]
  convs_per_stage: 2
  batch_norm: true
  dropout: 0.15
task:
  label_smoothing: 0.1
data:
  augment: {flip: true, shift: 1}
optimizer:
  lr: 0.08
  nesterov: true
  weight_decay: 5e-4
  no_decay: true
loader:
  batch_size: 128
trainer:
  epochs: 15
