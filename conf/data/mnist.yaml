root: null  # null: ~/.cache/runner/torchvision
download: true
train:
  _target_: runner.data.images.torchvision_sets.MNIST
  root: ${data.root}
  download: ${data.download}
  split: train
val:
  _target_: runner.data.images.torchvision_sets.MNIST
  root: ${data.root}
  download: ${data.download}
  split: val
predict:
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto
