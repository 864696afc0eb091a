# Images with masks that give each pixel's class, for segmentation. [format 2]
root: ???  # The folder of the dataset. [text]
size: 128  # Images and masks are stretched to a square with this side, in pixels.
classes: null  # The class names. null names them by their values in the masks. [a list, or null]
values: null  # Each class's value in the masks, such as 0 and 255, or its colour. null: 0, 1, 2 and so on. [a list, or null]
ignore_label: 255  # The value of pixels that have no class, unless `values` lists it.
flip: true  # Mirrors half of the training images from left to right.
min_crop_side: 0.7  # Trains on random crops of at least this share of each side.
val_share: 0.2  # The share of the images that is held out for validation, if there is no val/ folder.
train:  # The training set.
  _target_: runner.data.images.masks.Masks
  root: ${data.root}
  split: train  # The part of the data that this set reads.
  classes: ${data.classes}
  values: ${data.values}
  ignore_label: ${data.ignore_label}
  size: ${data.size}
  flip: ${data.flip}
  min_crop_side: ${data.min_crop_side}
  val_share: ${data.val_share}
  seed: ${seed}
val:  # The validation set.
  _target_: runner.data.images.masks.Masks
  root: ${data.root}
  split: val  # The part of the data that this set reads.
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  values: ${data.values}
  ignore_label: ${data.ignore_label}
  size: ${data.size}
  val_share: ${data.val_share}
  seed: ${seed}
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
