"""An `IterableDataset` as one logical stream, cut into global batches."""
