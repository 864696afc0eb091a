"""The loop, its step, evaluation and checkpoints. Nothing here knows of Hydra."""
