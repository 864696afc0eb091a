# Takes whole batches from a TensorDataset, on the training device. [format 1]
_target_: runner.loader.in_memory.InMemory
