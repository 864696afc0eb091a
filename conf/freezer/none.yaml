# Freezes nothing. [format 1]
_target_: runner.optim.freezer.Freezer
clock: auto  # The length of the run. runner fills it in. [auto]
rules: {}  # What is frozen when: <name>: {regex: ..., frozen: true}, from an `epoch` or a `step` on, with an optional `mode`.
freeze_norm_stats: true  # A frozen norm layer also keeps its running statistics.
