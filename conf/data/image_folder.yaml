# Images to classify, in a folder for each class or with a table of labels. [format 1]
root: ???  # A folder with a folder for each class; or, with data.labels, any folder of images. [text]
size: null  # The side in pixels that images are resized to. null: what the model's weights expect, or else 64. [a whole number, or null]
transforms: {}  # Transforms of the training images: <name>: {_target_: torchvision.transforms.v2.ColorJitter, ...}.
min_crop_area: null  # Trains on random crops of at least this share of the image. null: no random crops. [a number, or null]
val_share: 0.2  # The share of each class that is held out for validation, if there is no val/ folder.
score_test: true  # Scores the final weights on the test/ folder, if there is one beside train/. [format 2]
verify: true  # Looks for broken and truncated images before training.
reduce_jpegs: true  # Decodes large JPEGs at a smaller size, which is faster. false decodes them whole. [format 3]
train:  # The training set.
  _target_: runner.data.images.folder.ImageFolder
  root: ${data.root}
  split: train  # The part of the data that this set reads.
  size: ${data.size}
  transforms: ${data.transforms}
  min_crop_area: ${data.min_crop_area}
  val_share: ${data.val_share}
  seed: ${seed}
  verify: ${data.verify}
  reduce_jpegs: ${data.reduce_jpegs}  # [format 3]
val:  # The validation set.
  _target_: runner.data.images.folder.ImageFolder
  root: ${data.root}
  split: val  # The part of the data that this set reads.
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  size: ${data.size}
  val_share: ${data.val_share}
  seed: ${seed}
  verify: ${data.verify}
  reduce_jpegs: ${data.reduce_jpegs}  # [format 3]
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.ImageFiles
  size: ${data.size}
  reduce_jpegs: ${data.reduce_jpegs}  # [format 3]
