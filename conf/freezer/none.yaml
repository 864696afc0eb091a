_target_: runner.optim.freezer.Freezer
clock: auto
rules: {}
freeze_norm_stats: true
