# CIFAR-10, through torchvision. [format 1]
root: null  # The folder of the dataset. null: ~/.cache/runner/torchvision. [text, or null]
download: true  # Downloads the dataset if it is not there.
train:  # The training set.
  _target_: runner.data.images.torchvision_sets.CIFAR10
  root: ${data.root}
  download: ${data.download}
  split: train  # The part of the data that this set reads.
val:  # The validation set.
  _target_: runner.data.images.torchvision_sets.CIFAR10
  root: ${data.root}
  download: ${data.download}
  split: val  # The part of the data that this set reads.
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
