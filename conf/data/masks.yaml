root: ???
size: 128  # images and masks are stretched to a square of this side
classes: null  # their names; null: the values in the masks
values: null  # each class's value in the masks, such as [0, 255]; null: 0, 1, 2, ...
ignore_label: 255  # the value of pixels without a class, unless `values` lists it
flip: true  # left to right, in training
min_crop_side: 0.7  # training takes a random crop of at least this share of each side
val_share: 0.2  # where there is no val/ folder
train:
  _target_: runner.data.images.masks.Masks
  root: ${data.root}
  split: train
  classes: ${data.classes}
  values: ${data.values}
  ignore_label: ${data.ignore_label}
  size: ${data.size}
  flip: ${data.flip}
  min_crop_side: ${data.min_crop_side}
  val_share: ${data.val_share}
  seed: ${seed}
val:
  _target_: runner.data.images.masks.Masks
  root: ${data.root}
  split: val
  classes: auto
  values: ${data.values}
  ignore_label: ${data.ignore_label}
  size: ${data.size}
  val_share: ${data.val_share}
  seed: ${seed}
predict:
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto
