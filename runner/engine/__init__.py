"""The training loop, its step, validation and callbacks. Nothing here knows of Hydra."""
