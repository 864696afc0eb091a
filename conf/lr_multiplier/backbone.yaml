# Trains the model's backbone at a lower learning rate than its head. [format 1]
_target_: runner.optim.lr_multiplier.Multiplier
rules:  # <name>: {regex: ..., ratio: ...} scales the rate of the parameters that match. The last rule that matches wins.
  backbone:  # The rule for the backbone.
    regex: auto  # A regex of parameter names. auto: the model's `backbone`, or else all but its head. [text]
    ratio: 0.1  # Their learning rate is the policy's times this.
