"""Smoothed statistics and the places they are written to."""
