# Trains a LightningModule with its own steps, hooks and optimizer. It is the default for such a model. [format 5]
_target_: runner.lightning.task.Lightning
ignore: []  # Hooks that runner never calls, and that the module may go without. [a list]
