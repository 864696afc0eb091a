_target_: runner.optim.siamfcpp.lr_policy
clock: auto
schedule:
  - '{"name": "LinearLR", "start_lr": 1e-06, "end_lr": 0.08, "max_epoch": 1}'
  - '{"name": "CosineLR", "start_lr": 0.08, "end_lr": 1e-06, "max_epoch": 19}'
