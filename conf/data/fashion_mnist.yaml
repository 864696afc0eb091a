root: null  # null: Debian's dataset-fashion-mnist, else a download into ~/.cache/runner
url: https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion
train:
  _target_: runner.data.images.fashion_mnist.FashionMNIST
  root: ${data.root}
  url: ${data.url}
  split: train
val:
  _target_: runner.data.images.fashion_mnist.FashionMNIST
  root: ${data.root}
  url: ${data.url}
  split: val
predict:
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto
