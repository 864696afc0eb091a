# Images with boxes, annotated in YOLO's text files. [format 2]
root: ???  # The folder of the dataset. [text]
flip: true  # Mirrors half of the training images from left to right.
box_frame: auto  # For photos that EXIF rotates: whether boxes refer to the upright image or the stored one. [auto, upright or stored]
train:  # The training set.
  _target_: runner.data.detection.yolo.YOLO
  root: ${data.root}
  split: train  # The part of the data that this set reads.
  flip: ${data.flip}
  box_frame: ${data.box_frame}
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null]
  seed: ${seed}
val:  # The validation set.
  _target_: runner.data.detection.yolo.YOLO
  root: ${data.root}
  split: val  # The part of the data that this set reads.
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  box_frame: ${data.box_frame}
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null]
  seed: ${seed}
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.WholeImages
