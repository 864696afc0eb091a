"""Saving and restoring a run, whole, sharded or as changes, and reading weights from elsewhere."""
