"""Loading a stored run, and evaluating, applying and exporting its model. Both fronts call this."""
