# Predicts the next token of a text. [format 1]
_target_: runner.tasks.language_model.LanguageModel
