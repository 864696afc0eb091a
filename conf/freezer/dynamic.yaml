_target_: runner.optim.freezer.Freezer
clock: auto
rules: {}  # <name>: {regex, frozen, mode} with `epoch` or `step`
freeze_norm_stats: true  # a frozen norm layer keeps its running statistics too
