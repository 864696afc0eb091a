# Reads sample by sample, with workers that stay alive between epochs. [format 1]
_target_: runner.loader.multi_epoch.MultiEpoch
prefetch: 4  # How many batches each worker prepares ahead.
