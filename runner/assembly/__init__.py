"""Config in, objects out."""
