"""Tensors that keep how their values were made in place of the values, for models that a rank cannot hold."""
