"""Taking a run's steps again to look into them: replay, diff and verify. And checking users' code before a run."""
