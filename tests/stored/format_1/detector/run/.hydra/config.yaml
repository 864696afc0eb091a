seed: 0
init_from: null
trainer:
  epochs: 3
  max_steps: null
  accumulate: 1
  clip_grad_norm: null
  precision: fp32
  compile: false
  device: cpu
  threads: 1
  deterministic: false
  val_every_steps: null
  parallel: ddp
  find_unused_parameters: false
  sync_batch_norm: false
  channels_last: auto
  profile: false
checkpoint:
  every_steps: null
  every_minutes: 5
  keep: 1
  prefix: model
  infix: null
log:
  period: 3
  window: 20
monitor:
  metric: null
  mode: null
ema:
  decay: null
early_stop:
  patience: null
sweep:
  parallel: auto
  fail_fast: false
callbacks:
  pause:
    _target_: tests.support.stored.Pause
data:
  val:
    _target_: runner.data.voc.VOC
    root: ${data.root}
    split: ${data.val_split}
    classes: auto
    keep_difficult: ${data.keep_difficult}
    box_frame: ${data.box_frame}
  collate: null
  augment:
    flip: false
    shift: 0
  root: voc
  train_split: train
  val_split: val
  flip: true
  keep_difficult: false
  box_frame: auto
  train:
    _target_: runner.data.voc.VOC
    root: ${data.root}
    split: ${data.train_split}
    flip: ${data.flip}
    keep_difficult: ${data.keep_difficult}
    box_frame: ${data.box_frame}
  predict:
    _target_: runner.data.image_files.WholeImages
optimizer:
  no_decay: false
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0001
loader:
  batch_size: 2
  val_batch_size: null
  num_workers: 0
  shuffle: true
  drop_last: false
  _target_: runner.loader.choose.choose
task:
  _target_: runner.tasks.detection.Detection
  normalize_boxes: true
  min_score: 0
lr_policy:
  _target_: runner.optim.lr_policy.Cosine
  clock: auto
  lr: ${optimizer.lr}
  min_lr: 0.0
  warmup_steps: null
  warmup_epochs: null
  warmup_share: 0.05
  warmup_factor: 0.1
  warmup_method: linear
lr_multiplier:
  _target_: runner.optim.lr_multiplier.Multiplier
  rules: {}
freezer:
  _target_: runner.optim.freezer.Freezer
  clock: auto
  rules: {}
  freeze_norm_stats: true
launcher:
  nproc: auto
  nnodes: 1
  rdzv_endpoint: null
  rdzv_id: runner
  max_restarts: 0
  timeout_minutes: 30
logger:
  _target_: null
model:
  _target_: tests.support.stored.detector
  num_classes: auto
