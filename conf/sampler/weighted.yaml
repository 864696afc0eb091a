# Draws samples in proportion to the data set's sample_weights. [format 2]
_target_: runner.loader.samplers.Weighted
dataset: auto  # The training set. runner fills it in. [auto]
num_samples: null  # The number of draws in an epoch. null: as many as the data set has samples. [a whole number, or null]
replacement: true  # Lets a sample be drawn more than once in an epoch.
