_target_: runner.loader.samplers.Weighted
dataset: auto
num_samples: null  # in an epoch; null: as many as the data set has
replacement: true
