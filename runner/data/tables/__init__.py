"""Tables as data sets. Most modules here import Polars, so import them only when a table is read."""
