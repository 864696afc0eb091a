_target_: runner.loader.multi_epoch.MultiEpoch
prefetch: 4  # steps that each worker prepares ahead
