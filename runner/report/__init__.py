"""Leaderboards and HTML from run directories. Nothing here imports torch."""
