"""Image data sets, and the way from an image file to a model's input."""
