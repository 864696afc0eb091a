# Follows a learning rate schedule in the format of SiamFC++. [format 1]
_target_: runner.optim.siamfcpp.lr_policy
clock: auto  # The length of the run. runner fills it in. [auto]
schedule:  # SiamFC++'s list of JSON strings, or the same as maps.
  - '{"name": "LinearLR", "start_lr": 1e-06, "end_lr": 0.08, "max_epoch": 1}'
  - '{"name": "CosineLR", "start_lr": 0.08, "end_lr": 1e-06, "max_epoch": 19}'
