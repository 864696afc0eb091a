# Lowers the learning rate at given milestones. [format 1]
_target_: runner.optim.lr_policy.MultiStep
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
milestones: null  # The steps at which the rate drops. With neither list, it drops at 2/3 and 8/9 of the run. [a list, or null]
milestone_epochs: null  # The epochs at which the rate drops. [a list, or null]
gamma: 0.1  # Each drop multiplies the learning rate by this.
warmup_steps: null  # The length of the warm-up in steps. [a whole number, or null]
warmup_epochs: null  # The length of the warm-up in epochs. [a number, or null]
warmup_share: 0.0  # The length of the warm-up as a share of the run, unless it is given in steps or epochs.
warmup_factor: 0.1  # The warm-up starts at this share of the learning rate.
warmup_method: linear  # Whether the rate rises during the warm-up, or stays low until its end. [linear or constant]
warmup_first: false  # true starts the curve when the warm-up ends. With false, the warm-up scales the start of the curve. [format 2]
