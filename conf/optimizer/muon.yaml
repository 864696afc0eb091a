# @package _global_
# Muon for the hidden matrices and AdamW for the rest, from one backward pass.
optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-3
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.01
updates:
  muon:
    params: matrices
    optimizer:
      _target_: torch.optim.Muon
      lr: ${optimizer.lr}
      weight_decay: ${optimizer.weight_decay}
      momentum: 0.95
      adjust_lr_fn: match_rms_adamw  # which lets the two share a rate
  adamw:
    params: rest
