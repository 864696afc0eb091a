hydra:
  run:
    dir: run
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${short_id:}
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra_plugins.runner_plugins.RunnerLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: runner
    header: "runner trains PyTorch models from composed config.\n\n  runner init [DIR]
      \                write a small project of your own\n  runner [overrides]                train\n
      \ runner --multirun a=1,2 b=x,y     sweep\n  runner plan [overrides]           show
      the run without training\n  runner find-lr [overrides]        try rising rates,
      and suggest one\n  runner resume DIR [overrides]     finish a run or a sweep,
      in place\n  runner branch RUN [overrides]     a new run from one of RUN's checkpoints\n
      \ runner eval RUN [overrides]       validation metrics of a run's model\n  runner
      predict RUN INPUT...       apply a run's model to new files\n  runner export
      RUN                 write inference files\n  runner status [DIR...]            running,
      stalled and finished runs\n  runner compare DIR...             rank runs and
      sweeps\n  runner report DIR... [-o FILE]    the same as one HTML page\n  runner
      help KEY                   explain a key, or search the keys for a word\n\nEach
      command has its own --help, and `runner --version` shows the version.\n"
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
  mode: RUN
  searchpath: []
  callbacks: {}
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.run.dir=run
    task:
    - ~model
    - +model={_target_:tests.support.stored.Remembering}
    - loader.batch_size=8
    - trainer.max_steps=12
    - trainer.val_every_steps=6
    - trainer.threads=1
    - trainer.device=cpu
    - logger=none
    - log.period=3
    - checkpoint.keep=1
    - ++callbacks.pause={_target_:tests.support.stored.Pause}
  job:
    name: runner
    chdir: null
    override_dirname: ++callbacks.pause={_target_:tests.support.stored.Pause},+model={_target_:tests.support.stored.Remembering},checkpoint.keep=1,loader.batch_size=8,log.period=3,logger=none,trainer.device=cpu,trainer.max_steps=12,trainer.threads=1,trainer.val_every_steps=6,~model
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
    - path: /project/.src/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: /project/run
    choices:
      experiment: null
      debug: null
      logger: none
      launcher: torchrun
      sampler: shuffle
      loader: default
      freezer: none
      lr_multiplier: none
      lr_policy: warmup_cosine
      optimizer: sgd
      data: digits
      adapter: none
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
