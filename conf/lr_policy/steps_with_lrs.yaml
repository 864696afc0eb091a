# Takes each of a list of learning rates from a given step on. [format 1]
_target_: runner.optim.lr_policy.StepsWithLrs
clock: auto  # The length of the run. runner fills it in. [auto]
lrs: ???  # The learning rates, in order. optimizer.lr is not used. [a list]
steps: null  # The step at which each rate begins. The first is 0. [a list, or null]
epochs: null  # The epoch at which each rate begins, in place of steps. [a list, or null]
warmup_steps: null  # The length of the warm-up in steps. [a whole number, or null]
warmup_epochs: null  # The length of the warm-up in epochs. [a number, or null]
warmup_share: 0.0  # The length of the warm-up as a share of the run, unless it is given in steps or epochs.
warmup_factor: 0.1  # The warm-up starts at this share of the learning rate.
warmup_method: linear  # Whether the rate rises during the warm-up, or stays low until its end. [linear or constant]
