"""Trying the model out before training."""
