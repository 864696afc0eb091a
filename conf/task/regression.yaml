# Predicts one or more numbers for each sample. [format 1]
_target_: runner.tasks.regression.Regression
loss: mse  # The loss function. [mse, mae or huber]
standardize: true  # Trains on targets that are scaled to mean 0 and deviation 1. Results are in the original units.
