seed: 0
init_from: null
init_rename: {}
trainer:
  epochs: 20
  max_steps: 12
  max_tokens: null
  max_minutes: null
  accumulate: 1
  slices: null
  clip_grad_norm: null
  precision: fp32
  compile: false
  cuda_graphs: auto
  device: cpu
  threads: 1
  deterministic: false
  val_every_steps: 6
  val_batches: null
  parallel: ddp
  find_unused_parameters: false
  sync_batch_norm: false
  activation_checkpointing: null
  cudnn_benchmark: auto
  channels_last: auto
  profile: false
checkpoint:
  every_steps: null
  every_minutes: 5
  keep: 1
  keep_every: null
  changes_only: auto
  sharded: auto
  prefix: model
  infix: null
  attributes: true
log:
  period: 3
  window: 20
monitor:
  metric: null
  mode: null
ema:
  decay: null
guard:
  nonfinite: stop
  spike: null
  max_in_a_row: 25
early_stop:
  patience: null
sweep:
  parallel: auto
  fail_fast: false
  over:
  - seed
  - data.fold
  prune: null
  prune_factor: 3
  share: false
debug:
  mode: null
callbacks:
  pause:
    _target_: tests.support.stored.Pause
updates: {}
schedules: {}
metrics: {}
data:
  val:
    _target_: runner.data.images.digits.Digits
    split: val
  test: null
  test_path: null
  test_share: null
  header: null
  missing: null
  missing_target: null
  dates: null
  ids: null
  split_by: null
  split_as: null
  folds: null
  fold: null
  labels: null
  file_column: null
  label_column: null
  split_folders: true
  cache: auto
  collate: null
  augment:
    flip: false
    shift: 0
  seed_generators: true
  module: null
  live: false
  train:
    _target_: runner.data.images.digits.Digits
    split: train
  predict:
    _target_: runner.data.images.files.SmallImageFiles
    input_shape: auto
optimizer:
  no_decay: false
  closure: false
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0001
loader:
  batch_size: 8
  val_batch_size: null
  num_workers: auto
  shuffle: true
  drop_last: false
  split_val: true
  _target_: runner.loader.choose.choose
task:
  _target_: runner.tasks.classification.Classification
  label_smoothing: 0.0
  class_weights: null
  mixup: 0.0
  cutmix: 0.0
  ignore_label: null
  check_targets: true
adapter:
  _target_: null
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
  warmup_first: false
lr_multiplier:
  _target_: runner.optim.lr_multiplier.Multiplier
  rules: {}
freezer:
  _target_: runner.optim.freezer.Freezer
  clock: auto
  rules: {}
  freeze_norm_stats: true
sampler:
  _target_: null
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
  _target_: tests.support.stored.Remembering
