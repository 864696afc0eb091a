"""`data.live`: a training set that is read as it is at each step, in the training process."""
