_target_: runner.optim.lr_multiplier.Multiplier
rules: {}
