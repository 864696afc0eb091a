"""`runner check`: looking for the mistakes that train without an error."""
