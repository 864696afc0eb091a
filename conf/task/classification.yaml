_target_: runner.tasks.classification.Classification
label_smoothing: 0.0
class_weights: null  # a list with one for each class, or balanced
mixup: 0.0  # alpha of the Beta distribution; 0: off
cutmix: 0.0  # likewise
ignore_label: null  # of samples that have no class
check_targets: true  # false takes rows of floats that are not probabilities
