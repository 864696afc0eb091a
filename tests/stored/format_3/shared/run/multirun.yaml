hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${short_id:}
  sweep:
    dir: run
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra_plugins.runner_plugins.RunnerLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: runner
    header: "runner trains PyTorch models from composed config.\n\n  runner init [DIR]\
      \                 write a small project of your own\n  runner [overrides]  \
      \              train\n  runner --multirun a=1,2 b=x,y     sweep\n  runner plan\
      \ [overrides]           show the run without training\n  runner find-lr [overrides]\
      \        try rising rates, and suggest one\n  runner resume DIR [overrides]\
      \     finish a run or a sweep, in place\n  runner branch RUN [overrides]   \
      \  a new run from one of RUN's checkpoints\n  runner eval RUN [overrides]  \
      \     validation metrics of a run's model\n  runner predict RUN INPUT...   \
      \    apply a run's model to new files\n  runner export RUN                 write\
      \ inference files\n  runner status [DIR...]            running, stalled and\
      \ finished runs\n  runner compare DIR...             rank runs and sweeps\n\
      \  runner report DIR... [-o FILE]    the same as one HTML page\n\nEach command\
      \ has its own --help.\n"
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][%(name)s][%(levelname)s] - %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
      file:
        class: logging.FileHandler
        formatter: simple
        filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
    root:
      level: INFO
      handlers:
      - console
      - file
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.sweep.dir=run
    task:
    - experiment=table
    - data.path=sales.csv
    - data.missing=[-999]
    - task=classification
    - data.target=demand
    - data.drop=[sales,day]
    - model.hidden=[8]
    - loader.batch_size=12
    - optimizer.lr=0.02
    - lr_policy=constant
    - trainer.max_steps=4,8
    - trainer.val_every_steps=4
    - sweep.share=true
    - trainer.threads=1
    - trainer.device=cpu
    - logger=none
    - log.period=3
    - checkpoint.keep=1
    - ++callbacks.pause={_target_:tests.support.stored.Pause}
  job:
    name: runner
    chdir: null
    override_dirname: ++callbacks.pause={_target_:tests.support.stored.Pause},checkpoint.keep=1,data.drop=[sales,day],data.missing=[-999],data.path=sales.csv,data.target=demand,experiment=table,loader.batch_size=12,log.period=3,logger=none,lr_policy=constant,model.hidden=[8],optimizer.lr=0.02,sweep.share=true,task=classification,trainer.device=cpu,trainer.max_steps=4,8,trainer.threads=1,trainer.val_every_steps=4
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /runner/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: table
      debug: null
      logger: none
      launcher: torchrun
      sampler: shuffle
      loader: default
      freezer: none
      lr_multiplier: none
      lr_policy: constant
      optimizer: adamw
      data: csv
      adapter: none
      model: mlp
      task: classification
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: default
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: runner
      hydra/output: default
  verbose: false
seed: 0
init_from: null
init_rename: {}
trainer:
  epochs: 30
  max_steps: null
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
