_target_: runner.optim.lr_multiplier.Multiplier
rules:
  backbone:
    regex: auto  # the model's `backbone`, or else all but its head
    ratio: 0.1
