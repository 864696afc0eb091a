"""`runner average`: a run with the mean of other runs' weights."""
