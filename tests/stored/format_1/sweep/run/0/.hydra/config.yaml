seed: 0
init_from: null
trainer:
  epochs: 20
  max_steps: 8
  accumulate: 1
  clip_grad_norm: null
  precision: fp32
  compile: false
  device: cpu
  threads: 1
  deterministic: false
  val_every_steps: 4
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
  parallel: 1
  fail_fast: false
callbacks:
  pause:
    _target_: tests.support.stored.Pause
data:
  val:
    _target_: runner.data.digits.Digits
    split: val
  collate: null
  augment:
    flip: false
    shift: 0
  train:
    _target_: runner.data.digits.Digits
    split: train
  predict:
    _target_: runner.data.image_files.SmallImageFiles
    input_shape: auto
optimizer:
  no_decay: false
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
  dropout: 0.1
  batch_norm: false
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
