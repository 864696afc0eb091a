"""What `runner.data.table` is made of. Internal. These import Polars, so import them only when a table is read."""
