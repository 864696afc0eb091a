# torch's SGD, with momentum. [format 1]
_target_: torch.optim.SGD
lr: 0.1  # The peak learning rate, which lr_policy and lr_multiplier scale.
momentum: 0.9  # The share of the last update that is carried into the next.
nesterov: false  # Uses Nesterov's momentum.
weight_decay: 1e-4  # How strongly the weights are pulled towards 0.
