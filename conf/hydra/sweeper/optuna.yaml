_target_: hydra_plugins.runner_plugins.OptunaSweeper
n_trials: 20
sampler: tpe  # tpe, random
seed: 0
params: null  # key: range, as on the command line
