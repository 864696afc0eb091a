# @package _global_
# A pretrained network on a folder of images: the new head first, then all of it. Give data.root. [format 1]
defaults:
  - override /model: timm
  - override /data: image_folder
  - override /optimizer: adamw
  - override /lr_multiplier: backbone
  - override /freezer: dynamic

data:
  min_crop_area: 0.6
  augment: {flip: true}
optimizer:
  lr: 1e-2  # suits this ResNet; transformers usually need a tenth of it or less
  no_decay: true
freezer:
  rules:
    backbone: {regex: auto, frozen: true, epoch: 0}
    late: {regex: auto, frozen: false, epoch: 2}
loader:
  batch_size: 16
trainer:
  epochs: 8
