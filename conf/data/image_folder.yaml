root: ???  # a folder for each class; or any images, with data.labels=<a CSV file>
size: null  # null: what the model's weights expect, else 64
transforms: {}  # <name>: {_target_: torchvision.transforms.v2....}, for training images
min_crop_area: null  # set: a random crop of at least this share of the image, in training
val_share: 0.2  # where there is no val/ folder
score_test: true  # score the final weights on test/, if that is beside train/
verify: true  # look for broken and truncated images before training
reduce_jpegs: true  # decode large JPEGs at the size that the model needs; false: whole
train:
  _target_: runner.data.images.folder.ImageFolder
  root: ${data.root}
  split: train
  size: ${data.size}
  transforms: ${data.transforms}
  min_crop_area: ${data.min_crop_area}
  val_share: ${data.val_share}
  seed: ${seed}
  verify: ${data.verify}
  reduce_jpegs: ${data.reduce_jpegs}
val:
  _target_: runner.data.images.folder.ImageFolder
  root: ${data.root}
  split: val
  classes: auto
  size: ${data.size}
  val_share: ${data.val_share}
  seed: ${seed}
  verify: ${data.verify}
  reduce_jpegs: ${data.reduce_jpegs}
predict:
  _target_: runner.data.images.files.ImageFiles
  size: ${data.size}
  reduce_jpegs: ${data.reduce_jpegs}
