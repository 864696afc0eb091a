"""`checkpoint.mirror`: a copy of a run or a sweep at a URL, and fetching it from there."""
