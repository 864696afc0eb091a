# Finds objects and their boxes in images, and scores them with COCO's metrics. [format 1]
_target_: runner.tasks.detection.Detection
normalize_boxes: true  # Normalises the box head's targets for each class.
min_score: 0.5  # `runner predict` writes only the boxes that score at least this.
plain_cocoeval: false  # Scores as plain COCOeval does: at most 100 boxes of a class in an image, and one hit on a difficult object. [format 2]
