"""Scoring the model on validation and test sets, and following the best score."""
