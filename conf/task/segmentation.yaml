_target_: runner.tasks.segmentation.Segmentation
ignore_label: 255  # of pixels that have no class; -100 always is
class_weights: null  # a list with one for each class, or balanced
label_smoothing: 0.0
