"""Images with bounding boxes, in the common annotation formats."""
