hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${short_id:}
  sweep:
    dir: run
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra_plugins.runner_plugins.RunnerLauncher
  sweeper:
    _target_: hydra_plugins.runner_plugins.OptunaSweeper
    n_trials: 4
    sampler: tpe
    seed: 0
    params: null
  help:
    app_name: runner
    header: "runner trains PyTorch models from composed config.\n\n  runner [overrides]\
      \                train\n  runner --multirun a=1,2 b=x,y     sweep\n  runner\
      \ plan [overrides]           show the run without training\n  runner resume\
      \ DIR [overrides]     finish a run or a sweep, in place\n  runner eval RUN [overrides]\
      \       validation metrics of a run's model\n  runner predict RUN INPUT... \
      \      apply a run's model to new files\n  runner export RUN               \
      \  write inference files\n  runner compare DIR...             rank runs and\
      \ sweeps\n  runner report DIR... [-o FILE]    the same as one HTML page\n\n\
      Each command has its own --help.\n"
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
    - hydra/sweeper=optuna
    - hydra.sweeper.n_trials=4
    - hydra.sweep.dir=run
    task:
    - model.hidden=[4]
    - model.dropout=0.1
    - trainer.max_steps=8
    - trainer.val_every_steps=4
    - sweep.parallel=1
    - optimizer=choice(sgd,adam)
    - optimizer.lr=tag(log,interval(0.01,0.3))
    - trainer.threads=1
    - trainer.device=cpu
    - logger=none
    - log.period=3
    - checkpoint.keep=1
    - ++callbacks.pause={_target_:tests.support.stored.Pause}
  job:
    name: runner
    chdir: null
    override_dirname: ++callbacks.pause={_target_:tests.support.stored.Pause},checkpoint.keep=1,log.period=3,logger=none,model.dropout=0.1,model.hidden=[4],optimizer.lr=tag(log,interval(0.01,0.3)),optimizer=choice(sgd,adam),sweep.parallel=1,trainer.device=cpu,trainer.max_steps=8,trainer.threads=1,trainer.val_every_steps=4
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
      experiment: null
      logger: none
      launcher: torchrun
      loader: default
      freezer: none
      lr_multiplier: none
      lr_policy: warmup_cosine
      optimizer: sgd
      data: digits
      model: mlp
      task: classification
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: default
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: optuna
      hydra/launcher: runner
      hydra/output: default
  verbose: false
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
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0001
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
