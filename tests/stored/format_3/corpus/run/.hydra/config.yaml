seed: 0
init_from: null
init_rename: {}
trainer:
  epochs: 20
  max_steps: null
  max_tokens: 384
  max_minutes: null
  accumulate: 1
  slices: 2
  clip_grad_norm: 1.0
  precision: fp32
  compile: false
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
  sharded: true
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
    _target_: runner.data.corpus.HeldOut
    sources: ${data.sources}
    tokenizer: ${data.tokenizer}
    context: ${data.context}
    val_share: ${data.val_share}
    max_tokens: ${data.val_tokens}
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
  collate: null
  augment:
    flip: false
    shift: 0
  sources:
    tales:
      files: tales.jsonl
      weight: 3
    sums:
      files: sums.jsonl
      weight: 1
  tokenizer: ${oc.select:model.name,bytes}
  context: 8
  val_share: 0.2
  val_tokens: 64
  train:
    _target_: runner.data.corpus.Corpus
    sources: ${data.sources}
    tokenizer: ${data.tokenizer}
    context: ${data.context}
    val_share: ${data.val_share}
optimizer:
  no_decay: true
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.1
loader:
  batch_size: 4
  val_batch_size: null
  num_workers: auto
  shuffle: true
  drop_last: false
  _target_: runner.loader.choose.choose
task:
  _target_: runner.tasks.language_model.LanguageModel
model:
  _target_: runner.models.gpt.GPT
  vocab_size: auto
  context: auto
  width: 4
  depth: 1
  heads: 1
  dropout: 0.1
adapter:
  _target_: null
lr_policy:
  _target_: runner.optim.lr_policy.WarmupStableDecay
  clock: auto
  lr: ${optimizer.lr}
  min_lr: 0.0
  cooldown_steps: null
  cooldown_epochs: null
  cooldown_share: 0.2
  cooldown_method: linear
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
