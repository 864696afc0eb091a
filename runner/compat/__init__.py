"""Released names that others have superseded. Only the table in `runner.store.moved` leads here."""
