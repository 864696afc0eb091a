"""`runner replay`: going back to a step, to see its samples and layers and what made its loss."""
