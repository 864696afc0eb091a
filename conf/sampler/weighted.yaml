# Draws samples in proportion to the dataset's sample_weights. [format 2]
_target_: runner.loader.samplers.Weighted
dataset: auto  # The training set. runner fills it in. [auto]
num_samples: null  # The number of draws in an epoch. null: as many as the dataset has samples. [a whole number, or null]
replacement: true  # Lets a sample be drawn more than once in an epoch.
