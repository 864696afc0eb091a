# @package _global_
# Muon for the hidden matrices and AdamW for the rest, from one backward pass. [format 2]
optimizer:  # AdamW, for the parameters that Muon does not take.
  _target_: torch.optim.AdamW
  lr: 3e-3  # The peak learning rate of both optimizers.
  betas: [0.9, 0.95]  # The decay rates of the running means of the gradient and of its square.
  eps: 1e-8  # A small number that is added to the divisor, so that it is never 0.
  weight_decay: 0.01  # How strongly the weights are pulled towards 0.
updates:  # The two updates.
  muon:  # The update of the hidden matrices.
    params: matrices  # The parameters that this update changes.
    optimizer:  # torch's Muon.
      _target_: torch.optim.Muon
      lr: ${optimizer.lr}
      weight_decay: ${optimizer.weight_decay}
      momentum: 0.95  # The share of the last update that is carried into the next.
      adjust_lr_fn: match_rms_adamw  # Scales Muon's steps to the size of AdamW's, so that the two can share a learning rate.
  adamw:  # The update of all other parameters.
    params: rest  # The parameters that this update changes.
