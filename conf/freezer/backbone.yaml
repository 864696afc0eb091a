_target_: runner.optim.freezer.Freezer
clock: auto
rules:
  backbone:
    regex: auto  # the model's `backbone`, or else all but its head
    frozen: true
freeze_norm_stats: true
