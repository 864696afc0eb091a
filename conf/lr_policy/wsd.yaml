_target_: runner.optim.lr_policy.WarmupStableDecay
clock: auto
lr: ${optimizer.lr}
min_lr: 0.0
cooldown_steps: null
cooldown_epochs: null
cooldown_share: 0.2  # of the run, unless one of the two above is set
cooldown_method: linear  # linear, cosine, sqrt
warmup_steps: null
warmup_epochs: null
warmup_share: 0.05  # of the run, unless one of the two above is set
warmup_factor: 0.1
warmup_method: linear  # linear, constant
