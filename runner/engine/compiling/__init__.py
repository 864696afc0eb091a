"""The parts of `trainer.compile`. Internal."""
