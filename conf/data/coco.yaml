root: ???
train_images: train2017  # These four are relative to root.
train_annotations: annotations/instances_train2017.json
val_images: val2017
val_annotations: annotations/instances_val2017.json
flip: true
box_frame: auto  # for photos that EXIF turns, the pixels that boxes refer to: upright, stored
train:
  _target_: runner.data.coco.COCO
  root: ${data.root}
  images: ${data.train_images}
  annotations: ${data.train_annotations}
  flip: ${data.flip}
  box_frame: ${data.box_frame}
val:
  _target_: runner.data.coco.COCO
  root: ${data.root}
  images: ${data.val_images}
  annotations: ${data.val_annotations}
  classes: auto
  box_frame: ${data.box_frame}
predict:
  _target_: runner.data.image_files.WholeImages
