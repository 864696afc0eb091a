"""The run directory, its records and the copy of the user's code. Nothing here imports torch."""
