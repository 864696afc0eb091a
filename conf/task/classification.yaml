# Predicts one class for each sample, with the cross-entropy loss. [format 1]
_target_: runner.tasks.classification.Classification
label_smoothing: 0.0  # Spreads this share of each label's probability evenly over all classes.
class_weights: null  # Weights the loss: a list with a number for each class, or balanced to favour the rare ones. [a list, balanced, or null] [format 2]
mixup: 0.0  # Blends pairs of samples. The value is the alpha of the Beta distribution, and 0 turns it off. [format 2]
cutmix: 0.0  # Pastes a patch of one image into another. The value is the alpha of the Beta distribution, and 0 turns it off. [format 2]
ignore_label: null  # The label of samples that have no class, and are left out of the loss. [a whole number, or null] [format 2]
check_targets: true  # Refuses targets that are rows of floats but not probabilities. [format 2]
