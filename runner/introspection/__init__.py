"""Finding out what users' objects offer, and what their models are made of."""
