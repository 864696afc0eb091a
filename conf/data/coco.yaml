# Images with boxes, annotated in COCO's JSON format. [format 1]
root: ???  # The folder of the dataset. [text]
train_images: train2017  # The folder of training images, relative to root. If the default is not there, runner looks for it.
train_annotations: annotations/instances_train2017.json  # The training set's JSON file, relative to root. If the default is not there, runner looks for it.
val_images: val2017  # The folder of validation images, relative to root. If the default is not there, runner looks for it.
val_annotations: annotations/instances_val2017.json  # The validation set's JSON file, relative to root. If the default is not there, runner looks for it.
flip: true  # Mirrors half of the training images from left to right.
box_frame: auto  # For photos that EXIF rotates: whether boxes refer to the upright image or the stored one. [auto, upright or stored]
train:  # The training set.
  _target_: runner.data.detection.coco.COCO
  root: ${data.root}
  images: ${data.train_images}
  annotations: ${data.train_annotations}
  split: train  # The part of the data that this set reads. [format 2]
  paired_images: ${data.val_images}  # [format 2]
  paired_annotations: ${data.val_annotations}  # [format 2]
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null] [format 2]
  seed: ${seed}  # [format 2]
  flip: ${data.flip}
  box_frame: ${data.box_frame}
val:  # The validation set.
  _target_: runner.data.detection.coco.COCO
  root: ${data.root}
  images: ${data.val_images}
  annotations: ${data.val_annotations}
  split: val  # The part of the data that this set reads. [format 2]
  paired_images: ${data.train_images}  # [format 2]
  paired_annotations: ${data.train_annotations}  # [format 2]
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null] [format 2]
  seed: ${seed}  # [format 2]
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  box_frame: ${data.box_frame}
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.WholeImages
