_target_: runner.tasks.language_model.LanguageModel
