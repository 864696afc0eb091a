"""Checkpoints and weights that no process holds whole."""
