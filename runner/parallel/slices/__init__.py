"""`trainer.slices`: the same bits on any number of ranks."""
