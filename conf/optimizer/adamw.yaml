# torch's AdamW. [format 1]
_target_: torch.optim.AdamW
lr: 1e-3  # The peak learning rate, which lr_policy and lr_multiplier scale.
betas: [0.9, 0.999]  # The decay rates of the running means of the gradient and of its square.
eps: 1e-8  # A small number that is added to the divisor, so that it is never 0.
weight_decay: 0.01  # How strongly the weights are pulled towards 0.
