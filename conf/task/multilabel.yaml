# Predicts any number of classes for each sample. [format 2]
_target_: runner.tasks.multilabel.Multilabel
threshold: 0.5  # A class is predicted where its probability is above this.
