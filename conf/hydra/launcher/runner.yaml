# Runs a sweep's jobs on this machine. [format 1]
_target_: hydra_plugins.runner_plugins.RunnerLauncher
