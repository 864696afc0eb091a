_target_: runner.optim.lr_policy.StepsWithLrs
clock: auto
lrs: ???
steps: null  # the step at which each rate begins; the first is 0
epochs: null
warmup_steps: null
warmup_epochs: null
warmup_share: 0.0  # of the run, unless one of the two above is set
warmup_factor: 0.1
warmup_method: linear  # linear, constant
