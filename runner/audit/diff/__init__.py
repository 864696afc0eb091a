"""`runner diff`: the first step and tensor at which two runs part."""
