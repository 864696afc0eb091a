# @package _global_
# Two convolutions with pooling, on all of Fashion-MNIST. [format 1]
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /optimizer: adamw

model:
  dropout: 0.25
optimizer:
  lr: 3e-3
  weight_decay: 0.05
loader:
  batch_size: 128
trainer:
  epochs: 8
