# Predicts a class for each pixel. [format 2]
_target_: runner.tasks.segmentation.Segmentation
ignore_label: 255  # The label of pixels that have no class. -100 always means that.
class_weights: null  # Weights the loss: a list with a number for each class, or balanced to favour the rare ones. [a list, balanced, or null]
label_smoothing: 0.0  # Spreads this share of each label's probability evenly over all classes.
