seed: 0
init_from: null
init_rename: {}
trainer:
  epochs: 30
  max_steps: 4
  max_tokens: null
  max_minutes: null
  accumulate: 1
  slices: null
  clip_grad_norm: null
  precision: fp32
  compile: false
  device: cpu
  threads: 1
  deterministic: false
  val_every_steps: 4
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
  share: true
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
    _target_: runner.data.table.Table
    split: val
    path: ${data.path}
    target: ${data.target}
    target_kind: auto
    val_path: ${data.val_path}
    val_share: ${data.val_share}
    seed: ${seed}
    columns: auto
    classes: auto
    decimal: ${data.decimal}
    encoding: ${data.encoding}
    exact_targets: ${oc.select:data.train.exact_targets,false}
  test: null
  test_path: null
  test_share: null
  header: null
  missing:
  - -999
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
  collate: null
  augment:
    flip: false
    shift: 0
  path: sales.csv
  target: demand
  val_path: null
  val_share: 0.2
  categorical: []
  drop:
  - sales
  - day
  decimal: null
  encoding: null
  train:
    _target_: runner.data.table.Table
    split: train
    path: ${data.path}
    target: ${data.target}
    target_kind: auto
    val_path: ${data.val_path}
    val_share: ${data.val_share}
    seed: ${seed}
    categorical: ${data.categorical}
    drop: ${data.drop}
    decimal: ${data.decimal}
    encoding: ${data.encoding}
    header: null
    dates: numbers
    ids: drop
    exact_targets: true
  predict:
    _target_: runner.data.table.Rows
    columns: auto
    decimal: ${data.decimal}
    encoding: ${data.encoding}
optimizer:
  no_decay: false
  _target_: torch.optim.AdamW
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
loader:
  batch_size: 12
  val_batch_size: null
  num_workers: auto
  shuffle: true
  drop_last: false
  _target_: runner.loader.choose.choose
task:
  _target_: runner.tasks.classification.Classification
  label_smoothing: 0.0
  class_weights: null
  mixup: 0.0
  cutmix: 0.0
  ignore_label: null
  check_targets: true
model:
  _target_: runner.models.mlp.MLP
  input_shape: auto
  num_outputs: auto
  hidden:
  - 8
  dropout: 0.1
  batch_norm: false
adapter:
  _target_: null
lr_policy:
  _target_: runner.optim.lr_policy.Constant
  clock: auto
  lr: ${optimizer.lr}
  warmup_steps: null
  warmup_epochs: null
  warmup_share: 0.0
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
