seed: 0
init_from: null
trainer:
  epochs: 20
  max_steps: 12
  accumulate: 1
  clip_grad_norm: null
  precision: fp32
  compile: false
  device: cpu
  threads: 1
  deterministic: false
  val_every_steps: 3
  parallel: ddp
  find_unused_parameters: false
  sync_batch_norm: false
  channels_last: auto
  profile: false
checkpoint:
  every_steps: null
  every_minutes: 5
  keep: 3
  prefix: model
  infix: null
log:
  period: 5
  window: 20
monitor:
  metric: null
  mode: null
ema:
  decay: 0.5
early_stop:
  patience: 5
sweep:
  parallel: auto
  fail_fast: false
callbacks: {}
data:
  val:
    _target_: runner.data.digits.Digits
    split: val
  collate: null
  augment:
    flip: true
    shift: 1
  train:
    _target_: runner.data.digits.Digits
    split: train
  predict:
    _target_: runner.data.image_files.SmallImageFiles
    input_shape: auto
optimizer:
  no_decay: true
  _target_: torch.optim.AdamW
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
loader:
  batch_size: 32
  val_batch_size: null
  num_workers: auto
  shuffle: true
  drop_last: false
  _target_: runner.loader.choose.choose
task:
  _target_: runner.tasks.classification.Classification
  label_smoothing: 0.0
model:
  _target_: runner.models.mlp.MLP
  input_shape: auto
  num_outputs: auto
  hidden:
  - 4
  dropout: 0.0
  batch_norm: true
lr_policy:
  _target_: runner.optim.lr_policy.Plateau
  clock: auto
  lr: ${optimizer.lr}
  metric: null
  mode: null
  gamma: 0.1
  patience: 2
  threshold: 0.0001
  cooldown: 0
  min_lr: 0.0
  warmup_steps: null
  warmup_epochs: null
  warmup_share: 0.0
  warmup_factor: 0.1
  warmup_method: linear
lr_multiplier:
  _target_: runner.optim.lr_multiplier.Multiplier
  rules:
    backbone:
      regex: auto
      ratio: 0.1
freezer:
  _target_: runner.optim.freezer.Freezer
  clock: auto
  rules:
    early:
      regex: auto
    late:
      regex: auto
      frozen: false
      step: 4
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
