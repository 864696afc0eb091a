"""`trainer.activation_checkpointing`: recomputing activations in the backward pass."""
