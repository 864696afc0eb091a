# Small images of handwritten digits, which need no download. [format 1]
train:  # The training set.
  _target_: runner.data.images.digits.Digits
  split: train  # The part of the data that this set reads.
val:  # The validation set.
  _target_: runner.data.images.digits.Digits
  split: val  # The part of the data that this set reads.
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
