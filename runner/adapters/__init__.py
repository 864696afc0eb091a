"""Training a small part of a model: adapters, and weights files that hold only what has changed."""
