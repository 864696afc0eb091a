_target_: runner.optim.siamfcpp.lr_multiplier
schedule:
  - '{"name": "backbone", "regex": "basemodel", "ratio": 0.1}'
  - '{"name": "other", "regex": "^((?!basemodel).)*$", "ratio": 1}'
