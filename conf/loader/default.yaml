_target_: runner.loader.choose.choose  # in_memory for arrays, else multi_epoch
