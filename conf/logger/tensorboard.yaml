_target_: runner.stats.tensorboard.TensorBoard
run: auto
graph: true
