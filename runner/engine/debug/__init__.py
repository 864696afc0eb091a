"""What `debug` and `trainer.profile` add to a run."""
