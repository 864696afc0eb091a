_target_: runner.optim.lr_policy.MultiStep
clock: auto
lr: ${optimizer.lr}
milestones: null  # in steps; with neither list set, at 2/3 and 8/9 of the run
milestone_epochs: null
gamma: 0.1
warmup_steps: null
warmup_epochs: null
warmup_share: 0.0  # of the run, unless one of the two above is set
warmup_factor: 0.1
warmup_method: linear  # linear, constant
warmup_first: false  # true starts the curve after the warm-up, not under it
