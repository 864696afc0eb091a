"""Finding the state that users' objects keep outside any `state_dict`."""
