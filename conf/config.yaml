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
  - debug: null  # It is merged last, and is listed here so that an experiment can choose it.
  - experiment: null
  - override hydra/launcher: runner

# Written from runner/config/settings.py, which declares these keys.
seed: 0  # Decides the first weights, the order of samples, augmentation and dropout.
init_from: null  # Weights to start from: a run, a checkpoint, safetensors or a state dict; or a URL.

init_rename: {}  # Renames the weights of init_from: <name>: {regex: ..., replacement: ...}.

trainer:  # How long, where and how the model trains.
  epochs: 20  # The length of the run, in passes over the training set.
  max_steps: null  # The length of the run in optimizer steps. It replaces epochs.
  max_tokens: null  # The run's length in tokens. With max_steps, the shorter holds.
  max_minutes: null  # Saves and stops after this many minutes, with exit code 75.
  accumulate: 1  # Passes per step, for gradient accumulation. auto: as few as fit.
  slices: null  # Cuts batches into this many parts, for equal results on any rank count.
  clip_grad_norm: null  # Scales the gradient down when its global norm is above this.
  precision: fp32  # The precision of the arithmetic. bf16 and fp16 are mixed precision.
  compile: false  # Compiles training with torch.compile, for a slower start and faster steps.
  cuda_graphs: auto  # With compile, uses CUDA graphs. auto: if they need little memory.
  device: auto  # Where to train: cpu, cuda, mps or xpu. auto takes an accelerator if it can.
  threads: auto  # The CPU threads of each process. auto divides the cores among them.
  deterministic: false  # Uses only deterministic kernels, which a GPU needs to repeat a run exactly.
  val_every_steps: null  # Validates every so many steps. null: after each epoch.
  val_batches: null  # Validates on only this many batches. null: on all of them.
  parallel: ddp  # ddp copies the model to each device, and fsdp shards it.
  find_unused_parameters: false  # Lets DDP train a model that leaves some parameters unused in a step.
  sync_batch_norm: false  # Computes batch norm's statistics over the batches of all devices.
  activation_checkpointing: null  # Modules to recompute, to save memory: a regex or auto.
  cudnn_benchmark: auto  # Lets cuDNN pick its fastest kernels. auto: for fixed shapes.
  channels_last: auto  # Uses the channels-last memory format. auto: where it suits convolutions.
  profile: false  # Traces five steps with torch's profiler, into the run's profile/ folder.
  stop_at: null  # Saves and stops after this many steps, with exit code 75.
  val_new_tokens: null  # The most tokens in an answer that is generated for text metrics. null: up to data.context.

checkpoint:  # When checkpoints are saved, and which are kept.
  every_steps: null  # Saves a checkpoint every so many steps.
  every_minutes: 5  # Saves a checkpoint every so many minutes.
  keep: 3  # How many of the newest checkpoints are kept, beside the best one.
  keep_every: null  # Also saves every so many steps, and never deletes those.
  changes_only: auto  # Saves only the weights that have changed. auto: with an adapter.
  sharded: auto  # Each rank saves its own part. auto: under FSDP, from 256 MiB.
  prefix: model  # The start of a checkpoint's file name, as in model_iter_100.pt.
  infix: null  # A word to put after the prefix in a checkpoint's file name.
  attributes: true  # Also saves changed attributes that no state_dict has.
  spread: null  # Also keeps up to this many checkpoints, evenly spread over the run.
  mirror: null  # Keeps a copy of the run at this URL, such as s3://bucket/run.

log:  # How often the loss is logged, and how it is smoothed.
  period: 20  # Logs a line every so many steps.
  window: 20  # A logged loss is the median of this many recent steps.
  layers: false  # Sends each layer's gradient norm, update and largest output to the logger.

monitor:  # The metric by which a run is judged.
  metric: null  # The metric that picks the best checkpoint and ranks runs. null: the task's.
  mode: null  # Whether that metric is best at its min or its max. null: runner works it out.

ema:  # An exponential moving average of the weights.
  decay: null  # Keeps a moving average of the weights with this decay, and validates that.

guard:  # Skipping steps whose loss or gradient looks wrong.
  nonfinite: stop  # Whether NaN or infinity stops the run or skips the step.
  spike: null  # Skips a step whose loss is this many standard deviations above recent ones.
  max_in_a_row: 25  # Ends the run as diverged when more steps than this are skipped in a row.

early_stop:  # Ending a run that no longer improves.
  patience: null  # Ends the run after this many validations without a new best.

sweep:  # How the jobs of --multirun are run.
  parallel: auto  # How many jobs run at once. auto: as many as the GPUs hold, or else 1.
  fail_fast: false  # Stops the whole sweep when one job fails.
  over: [seed, data.fold]  # Jobs that differ only in these keys are averaged.
  prune: null  # halving stops the weaker settings early.
  prune_factor: 3  # At each round of pruning, one setting in this many goes on.
  share: false  # Trains only once the first steps that several jobs have in common.
  zip: []  # Swept keys whose values are paired in order, instead of crossed.

debug:  # Short runs that help to find a fault.
  mode: null  # The debugging mode. Set it with debug=<name>.

callbacks: {}  # Your code to call during training: <name>: {_target_: ...}.

updates: {}  # Several optimizers: <name>: {params: <regex>, optimizer: ..., task: ...}.

schedules: {}  # Numbers that change with the step: <name>: {phases: [...], sets: ...}.

metrics: {}  # More validation metrics: <name>: {_target_: torchmetrics.F1Score, ...}.

data:
  val: null  # The validation set, or several by name. null trains without validation.
  test: null  # A dataset on which the final weights are scored once.
  test_path: null  # For tables: a file to use as the test set.
  test_share: null  # For tables: the share of the rows to hold out for the test.
  header: null  # Whether a table's first row names its columns. null: it must look so.
  missing: null  # More values that mean a missing cell, such as [-999, unknown].
  missing_target: null  # drop leaves out rows that have no target.
  dates: null  # How a table's dates are read. null: as numbers, if the order is clear.
  ids: null  # keep learns from row numbers and ids too. null: drop.
  split_by: null  # A column to split by: whole groups, or the latest dates.
  split_as: null  # Whether split_by's column is a time or a group.
  folds: null  # Cuts the training data into this many cross-validation folds.
  fold: null  # The fold to validate on, from 0. The others are trained on.
  labels: null  # For image folders: a table that gives each image's class.
  file_column: null  # The column of data.labels with file names. null finds it.
  label_column: null  # The column of data.labels with the classes, or a list of columns of 0 and 1. null finds it.
  split_folders: true  # Reads image folders such as train/ as splits, not as classes.
  cache: auto  # Keeps decoded images on disk. auto: large JPEGs, if they fit.
  collate: null  # Your function that joins samples into a batch. null stacks them.
  augment:
    flip: false  # Mirrors half of the training images from left to right.
    shift: 0  # Moves each training image by up to this many pixels.
  seed_generators: true  # Also seeds the generators that a dataset holds.
  module: null  # A LightningDataModule, which gives the datasets and their batches.
  live: false  # Reads the training set as it is at each step, for data that changes.
  keep_groups: true  # Keeps each of a dataset's `groups` in one fold.
  check_overlap: true  # Warns of held-out samples that are also in the training set.
  pixel_range: auto  # Black and white in 16-bit images, such as [0, 4095]. auto measures a narrow range. null: the format's.
  extra_fields: true  # Instructions: reads system, history, tools and all fields of a message.

optimizer:
  no_decay: false  # Spares biases and norm layers from weight decay.
  closure: false  # Gives optimizer.step a closure that repeats the passes, for SAM.

loader:  # How samples are put into batches.
  batch_size: 32  # The samples in one step, over all devices and accumulation passes.
  val_batch_size: null  # The batch size of each device in validation. null: as in training.
  num_workers: auto  # The processes that load data. auto: none on a CPU, up to 8 beside a GPU.
  shuffle: true  # Reads the training set in a new random order in each epoch.
  drop_last: false  # Leaves out an epoch's last batch if it is smaller than the others.
  split_val: true  # Divides validation among the ranks. false: each reads all of it, in order.
  ramp: null  # Changes the batch size at these steps. batch_size holds before the first.

frozen: {}  # Teachers and references, for run.frozen: <name>: {_target_: ...}.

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
        runner check [overrides]          look for mistakes that raise no error
        runner find-lr [overrides]        try rising rates, and suggest one
        runner resume DIR [overrides]     finish a run or a sweep, in place
        runner branch RUN [overrides]     a new run from one of RUN's checkpoints
        runner replay RUN --step N|worst  look into a step: its samples and layers
        runner diff A B                   find the step and layer at which two runs part
        runner verify RUN [--all]         train between checkpoints again, and compare
        runner eval RUN [overrides]       validation metrics of a run's model
        runner predict RUN INPUT...       apply a run's model to new files
        runner export RUN                 write inference files
        runner average RUN... -o DIR      a run with the mean of their weights
        runner status [DIR...]            running, stalled and finished runs
        runner tag RUN NAME...            put tags or a note on a run
        runner clean DIR... [--yes]       remove the checkpoints of finished runs
        runner compare DIR...             rank runs and sweeps
        runner report DIR... [-o FILE]    the same as one HTML page
        runner cache [NAME...] [--remove] list or remove cached tokens, images and downloads
        runner help KEY                   explain a key, or search the keys for a word

      Each command has its own --help, and `runner --version` shows the version.
