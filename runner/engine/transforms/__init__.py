"""What the `trainer` keys do to a model in place. Its names stay as they are. Internal."""
