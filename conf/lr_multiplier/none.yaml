# Trains every parameter at the same learning rate. [format 1]
_target_: runner.optim.lr_multiplier.Multiplier
rules: {}  # <name>: {regex: ..., ratio: ...} scales the rate of the parameters that match. The last rule that matches wins.
