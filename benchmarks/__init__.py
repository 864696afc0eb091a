"""Speed, measured beside other ways to run the same maths. `python -m benchmarks` runs them all."""
