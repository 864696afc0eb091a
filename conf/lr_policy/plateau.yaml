# Lowers the learning rate when a validation metric stops improving. [format 1]
_target_: runner.optim.lr_policy.Plateau
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
metric: null  # The validation metric to follow. null: monitor.metric. [text, or null]
mode: null  # Whether that metric is best at its min or its max. null: runner works it out. [min or max, or null]
gamma: 0.1  # Each drop multiplies the learning rate by this.
patience: 2  # How many validations without improvement may pass before the rate drops.
threshold: 1e-4  # The least relative change that counts as an improvement.
cooldown: 0  # How many validations to wait after a drop before counting again.
min_lr: 0.0  # The learning rate falls no lower than this.
warmup_steps: null  # The length of the warm-up in steps. [a whole number, or null]
warmup_epochs: null  # The length of the warm-up in epochs. [a number, or null]
warmup_share: 0.0  # The length of the warm-up as a share of the run, unless it is given in steps or epochs.
warmup_factor: 0.1  # The warm-up starts at this share of the learning rate.
warmup_method: linear  # Whether the rate rises during the warm-up, or stays low until its end. [linear or constant]
