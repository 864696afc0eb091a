_target_: runner.tasks.detection.Detection
normalize_boxes: true
min_score: 0.5  # of the boxes that `predict` writes
plain_cocoeval: false  # true: at most 100 boxes of a class in an image, and one hit on a difficult object
