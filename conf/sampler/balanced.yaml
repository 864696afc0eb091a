# Draws every class equally often. [format 2]
_target_: runner.loader.samplers.Balanced
dataset: auto  # The training set. runner fills it in. [auto]
num_samples: null  # The number of draws in an epoch. null: as many as the dataset has samples. [a whole number, or null]
