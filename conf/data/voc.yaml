# Images with boxes, annotated in Pascal VOC's XML files. [format 1]
root: ???  # The folder of the dataset. [text]
train_split: train  # The training images: the name of a list in ImageSets/Main, or of a folder.
val_split: val  # The validation images: the name of a list in ImageSets/Main, or of a folder.
flip: true  # Mirrors half of the training images from left to right.
keep_difficult: false  # Trains on and scores the objects that are marked as difficult, like any other.
box_frame: auto  # For photos that EXIF rotates: whether boxes refer to the upright image or the stored one. [auto, upright or stored]
train:  # The training set.
  _target_: runner.data.detection.voc.VOC
  root: ${data.root}
  split: ${data.train_split}
  side: train  # Whether this is the training set or the validation set. [format 2]
  paired: ${data.val_split}  # [format 2]
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null] [format 2]
  seed: ${seed}  # [format 2]
  flip: ${data.flip}
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
val:  # The validation set.
  _target_: runner.data.detection.voc.VOC
  root: ${data.root}
  split: ${data.val_split}
  side: val  # Whether this is the training set or the validation set. [format 2]
  paired: ${data.train_split}  # [format 2]
  val_share: ${oc.select:data.val_share,null}  # Where there is no validation set, a fifth of the images is held out. +data.val_share=0.1 changes that share. [a number, or null] [format 2]
  seed: ${seed}  # [format 2]
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.WholeImages
