_target_: runner.tasks.classification.Classification
label_smoothing: 0.0
