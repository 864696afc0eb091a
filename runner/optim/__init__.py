"""Optimizers, rates and freezing, each a function of the step."""
