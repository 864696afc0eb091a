"""The code that a run was made from: finding it, keeping a copy, and running that copy."""
