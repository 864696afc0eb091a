# Searches ranges of values with Optuna, in place of a grid. [format 1]
_target_: hydra_plugins.runner_plugins.OptunaSweeper
n_trials: 20  # How many settings the search tries.
sampler: tpe  # tpe learns from earlier trials, and random does not. [tpe or random]
seed: 0  # The seed of the search's draws.
params: null  # The ranges to search, as key: range, in place of giving them on the command line. [a map, or null]
