"""What users' code changes during a run in the optimizers' groups, in `requires_grad` and in the layers' modes."""
