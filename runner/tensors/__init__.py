"""Tensors that are sharded, deferred, or on their way between the device and a checkpoint."""
