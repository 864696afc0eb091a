"""`checkpoint.attributes`: saving what users' objects have changed outside their `state_dict`."""
