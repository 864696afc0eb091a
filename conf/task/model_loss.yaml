# Calls the model with the batch's fields, and trains on the loss that it returns. [format 5]
_target_: runner.tasks.model_loss.ModelLoss
count: auto  # What the model's loss is a mean over. next_labels leaves out each row's first label, as a causal model does. [auto, samples, labels or next_labels]
