"""Processes, signals and torchrun."""
