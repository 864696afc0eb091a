_target_: runner.optim.lr_policy.Plateau
clock: auto
lr: ${optimizer.lr}
metric: null  # null: monitor.metric
mode: null
gamma: 0.1
patience: 2  # validations without improvement that pass before the rate drops
threshold: 1e-4
cooldown: 0
min_lr: 0.0
warmup_steps: null
warmup_epochs: null
warmup_share: 0.0  # of the run, unless one of the two above is set
warmup_factor: 0.1
warmup_method: linear  # linear, constant
