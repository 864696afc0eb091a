_target_: runner.tasks.detection.Detection
normalize_boxes: true
min_score: 0.5  # of the boxes that `predict` writes
