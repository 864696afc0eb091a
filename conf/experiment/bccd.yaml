# @package _global_
# Blood cells (the BCCD dataset) with a Faster R-CNN that is small enough for a CPU. Give data.root. [format 1]
defaults:
  - override /task: detection
  - override /model: faster_rcnn
  - override /data: voc
  - override /optimizer: adamw
  - override /freezer: dynamic

model:
  name: resnet18.a1_in1k
  stages: 2
  fpn: false
  anchor_sizes: [20, 50, 100]
  min_size: 240
  max_size: 320
  box_batch_size_per_image: 64
  box_positive_fraction: 0.5
  rpn_pre_nms_top_n_train: 1000
  rpn_post_nms_top_n_train: 300
  rpn_pre_nms_top_n_test: 600
  rpn_post_nms_top_n_test: 150
data:
  train_split: trainval
  val_split: test
optimizer:
  lr: 1e-3
freezer:
  rules:
    early: {regex: '^backbone\.(conv1|bn1|layer1)\.', frozen: true}
loader:
  batch_size: 2
trainer:
  epochs: 5
monitor:
  metric: val/map50
