"""Composing and checking config. Nothing here imports torch."""
