"""`trainer.compile`: running the step, a pass or the model through torch.compile."""
