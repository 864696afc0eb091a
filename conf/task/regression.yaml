_target_: runner.tasks.regression.Regression
loss: mse  # mse, mae, huber
standardize: true
