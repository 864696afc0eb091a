defaults:
  - _self_
  - task: classification
  - model: mlp
  - adapter: none
  - data: digits
  - optimizer: sgd
  - lr_policy: warmup_cosine
  - lr_multiplier: none
  - freezer: none
  - loader: default
  - sampler: shuffle
  - launcher: torchrun
  - logger: tensorboard
  - debug: null  # merged last of all; it stands here so that an experiment can choose it
  - experiment: null
  - override hydra/launcher: runner

seed: 0
init_from: null  # a run directory, a checkpoint, a safetensors file or a state dict
init_rename: {}  # <name>: {regex: ..., replacement: ...}, for the names in init_from

trainer:
  epochs: 20
  max_steps: null  # when set, the length of the run in place of epochs
  max_tokens: null  # the same, for windows of text; with max_steps too, the shorter holds
  max_minutes: null  # saves and stops after this long, with exit code 75
  accumulate: 1  # passes in a step; auto: as few as fit the device's memory
  slices: null  # cuts each batch into so many fixed parts, which gives the same bits on any number of ranks
  clip_grad_norm: null
  precision: fp32  # fp32, tf32, bf16, fp16
  compile: false
  cuda_graphs: auto  # with compile; auto: where a pass needs little memory
  device: auto  # auto, cpu, or torch's accelerator: cuda, mps, xpu
  threads: auto
  deterministic: false
  val_every_steps: null  # null: after each epoch
  val_batches: null  # when set, validation stops after this many batches
  parallel: ddp  # ddp, fsdp
  find_unused_parameters: false
  sync_batch_norm: false
  activation_checkpointing: null  # auto, or a regex of the modules to recompute in the backward pass
  cudnn_benchmark: auto  # auto: on, unless the samples differ in shape
  channels_last: auto
  profile: false

checkpoint:
  every_steps: null
  every_minutes: 5
  keep: 3
  keep_every: null  # saves after every so many steps, and keeps those for good
  changes_only: auto  # true leaves out the weights that are as at the start; auto: with an adapter
  sharded: auto  # true: each rank writes its own part; auto: under FSDP, from 256 MiB of weights
  prefix: model
  infix: null

log:
  period: 20
  window: 20

monitor:  # null: what the task suggests
  metric: null
  mode: null  # min, max

ema:
  decay: null

guard:  # steps whose update is left out
  nonfinite: stop  # stop, skip
  spike: null  # a loss this many standard deviations above those of the recent steps
  max_in_a_row: 25  # more end the run as diverged

early_stop:
  patience: null  # validations without a new best

sweep:
  parallel: auto
  fail_fast: false
  over: [seed, data.fold]  # the keys that are repeats of one setting
  prune: null  # halving: weak settings stop early
  prune_factor: 3
  share: false  # true trains the steps that jobs have in common once

debug:
  mode: null  # set by debug=smoke, debug=overfit or debug=anomaly

callbacks: {}

# <name>: {params: <regex>, task: ..., optimizer: ..., lr_policy: ..., every: 1}; empty: one update of everything
updates: {}

# <name>: {phases: [...], sets: optimizer.<field>}; numbers that change with the step, as run.values[name]
schedules: {}

# <name>: {_target_: torchmetrics.F1Score, ...}, computed in validation and in the test
metrics: {}

# Keys that every option of these groups has, users' own included.
data:
  val: null
  test: null
  test_path: null  # for tables: a file to test on
  test_share: null  # or this share of the rows
  header: null  # of a table: true, or false to name its columns 1, 2, ...; null: it must look like one
  missing: null  # what else stands for a missing value, such as [-999, unknown]
  missing_target: null  # drop: leave out rows that have no target; null: error
  dates: null  # day_first, month_first, or text for categories; null: numbers, where the order is plain
  ids: null  # keep: learn from row numbers and codes too; null: drop
  split_by: null  # a column: dates hold out the latest rows, and any other keeps a group's rows together
  split_as: null  # time, group; null: as that column shows
  folds: null  # when set, validate on fold number `fold` of the training data, and train on the rest
  fold: null
  labels: null  # for image folders: a CSV file with each image's class
  file_column: null  # its column of file names or ids; null: the one that names the images
  label_column: null  # null: the only other column, or the one named label, class, category or target
  split_folders: true  # false: each folder of an image folder is a class, whatever its name
  cache: auto  # keep an image folder's decoded images on disk; auto: the large JPEGs, if they fit easily
  collate: null
  augment:
    flip: false
    shift: 0

optimizer:
  no_decay: false  # true spares biases and norm layers from weight decay

loader:
  batch_size: 32  # the global batch of one step
  val_batch_size: null  # on each rank; null: as in training
  num_workers: auto
  shuffle: true
  drop_last: false

hydra:
  job:
    name: runner
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${short_id:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${short_id:}
    subdir: ${hydra.job.num}
  help:
    app_name: runner
    header: |
      runner trains PyTorch models from composed config.

        runner init [DIR]                 write a small project of your own
        runner [overrides]                train
        runner --multirun a=1,2 b=x,y     sweep
        runner plan [overrides]           show the run without training
        runner find-lr [overrides]        try rising rates, and suggest one
        runner resume DIR [overrides]     finish a run or a sweep, in place
        runner branch RUN [overrides]     a new run from one of RUN's checkpoints
        runner eval RUN [overrides]       validation metrics of a run's model
        runner predict RUN INPUT...       apply a run's model to new files
        runner export RUN                 write inference files
        runner status [DIR...]            running, stalled and finished runs
        runner compare DIR...             rank runs and sweeps
        runner report DIR... [-o FILE]    the same as one HTML page

      Each command has its own --help.
