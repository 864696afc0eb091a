_target_: runner.tasks.multilabel.Multilabel
threshold: 0.5  # a class is predicted where its probability is above this
