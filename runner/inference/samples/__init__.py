"""Evidence sample by sample: rows, classes, an interval, and the worst and suspect samples."""
