_target_: runner.optim.lr_policy.Linear
clock: auto
lr: ${optimizer.lr}
min_lr: 0.0
warmup_steps: null
warmup_epochs: null
warmup_share: 0.0  # of the run, unless one of the two above is set
warmup_factor: 0.1
warmup_method: linear  # linear, constant
warmup_first: false  # true starts the curve after the warm-up, not under it
