"""Making a run's data sets, and deciding their splits, their order and the run's length."""
