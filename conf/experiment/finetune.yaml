# @package _global_
# A pretrained network on a folder of images: the new head first, then all of it. Give data.root.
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
  lr: 3e-3
  no_decay: true
freezer:
  rules:
    backbone: {regex: auto, frozen: true, epoch: 0}
    late: {regex: auto, frozen: false, epoch: 2}
trainer:
  epochs: 8
