"""Scheduling and searching over many runs."""
