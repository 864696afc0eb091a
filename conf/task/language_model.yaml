# Predicts the next token of a text. [format 1]
_target_: runner.tasks.language_model.LanguageModel
chunked: auto  # Computes the logits and the loss a few positions at a time, to save memory. auto: where they would take over 256 MiB. [true, false or auto] [format 5]
