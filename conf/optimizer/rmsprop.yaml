# torch's RMSprop. [format 1]
_target_: torch.optim.RMSprop
lr: 1e-3  # The peak learning rate, which lr_policy and lr_multiplier scale.
alpha: 0.99  # The decay rate of the running mean of the squared gradient.
eps: 1e-8  # A small number that is added to the divisor, so that it is never 0.
momentum: 0.0  # The share of the last update that is carried into the next.
weight_decay: 0.0  # How strongly the weights are pulled towards 0.
