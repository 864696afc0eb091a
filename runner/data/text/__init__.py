"""Text data sets: characters, corpora, instructions and labelled texts."""
