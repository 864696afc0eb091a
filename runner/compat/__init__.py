"""Released functions that others have superseded. Only `runner.moved` leads here."""
