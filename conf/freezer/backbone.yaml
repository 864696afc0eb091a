# Freezes the model's backbone for the whole run. [format 1]
_target_: runner.optim.freezer.Freezer
clock: auto  # The length of the run. runner fills it in. [auto]
rules:  # What is frozen when: <name>: {regex: ..., frozen: true}, from an `epoch` or a `step` on, with an optional `mode`.
  backbone:  # The rule for the backbone.
    regex: auto  # A regex of parameter names. auto: the model's `backbone`, or else all but its head. [text]
    frozen: true  # Whether those parameters are frozen.
freeze_norm_stats: true  # A frozen norm layer also keeps its running statistics.
