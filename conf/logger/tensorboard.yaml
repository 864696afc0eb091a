# Writes TensorBoard's event files into the run's directory. [format 1]
_target_: runner.stats.tensorboard.TensorBoard
run: auto  # The run that is logged. runner fills it in. [auto]
graph: true  # Also logs the model's graph.
