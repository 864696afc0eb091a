# Lowers the learning rate along a straight line. [format 1]
_target_: runner.optim.lr_policy.Linear
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
min_lr: 0.0  # The learning rate falls no lower than this.
warmup_steps: null  # The length of the warm-up in steps. [a whole number, or null]
warmup_epochs: null  # The length of the warm-up in epochs. [a number, or null]
warmup_share: 0.0  # The length of the warm-up as a share of the run, unless it is given in steps or epochs.
warmup_factor: 0.1  # The warm-up starts at this share of the learning rate.
warmup_method: linear  # Whether the rate rises during the warm-up, or stays low until its end. [linear or constant]
warmup_first: false  # true starts the curve when the warm-up ends. With false, the warm-up scales the start of the curve. [format 2]
