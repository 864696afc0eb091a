# Fashion-MNIST: small grey images of clothes, in ten classes. [format 1]
root: null  # The folder of the dataset. null: Debian's dataset-fashion-mnist, or else a download into ~/.cache/runner. [text, or null]
url: https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion  # Where the dataset is downloaded from.
train:  # The training set.
  _target_: runner.data.images.fashion_mnist.FashionMNIST
  root: ${data.root}
  url: ${data.url}
  split: train  # The part of the data that this set reads.
val:  # The validation set.
  _target_: runner.data.images.fashion_mnist.FashionMNIST
  root: ${data.root}
  url: ${data.url}
  split: val  # The part of the data that this set reads.
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
