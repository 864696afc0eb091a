# Scales the learning rate of some parameters, by your rules. [format 1]
_target_: runner.optim.lr_multiplier.Multiplier
rules: {}  # <name>: {regex: ..., ratio: ...} scales the rate of the parameters that match. The last rule that matches wins.
