_target_: runner.optim.lr_multiplier.Multiplier
rules: {}  # <name>: {regex, ratio}; the last rule that matches a parameter wins
