"""How runner extends Hydra: finding files, laying them over one another, explaining errors, and global state."""
