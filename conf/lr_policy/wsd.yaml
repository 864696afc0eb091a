# Warm-up, stable, decay: holds the learning rate, and lowers it at the end of the run. [format 2]
_target_: runner.optim.lr_policy.WarmupStableDecay
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
min_lr: 0.0  # The learning rate falls no lower than this.
cooldown_steps: null  # The length of the final decay in steps. [a whole number, or null]
cooldown_epochs: null  # The length of the final decay in epochs. [a number, or null]
cooldown_share: 0.2  # The length of the final decay as a share of the run, unless it is given in steps or epochs.
cooldown_method: linear  # The shape of the final decay. [linear, cosine or sqrt]
warmup_steps: null  # The length of the warm-up in steps. [a whole number, or null]
warmup_epochs: null  # The length of the warm-up in epochs. [a number, or null]
warmup_share: 0.05  # The length of the warm-up as a share of the run, unless it is given in steps or epochs.
warmup_factor: 0.1  # The warm-up starts at this share of the learning rate.
warmup_method: linear  # Whether the rate rises during the warm-up, or stays low until its end. [linear or constant]
